import pytest

from layerscope.bench import models, step_cost


@pytest.mark.parametrize("name", models.WORKLOADS)
def test_beside_the_other_tools(table, name):
    workload = models.WORKLOADS[name]("cpu")
    table(step_cost, *workload, peers=True, compiled=name == "tiny", seconds=90, title=name)
