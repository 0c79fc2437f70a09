import pytest

from benchmarks.test_step import SECONDS
from layerscope.bench import models, step_cost


@pytest.mark.parametrize(("name", "share"), [("transformer", 1), ("cnn", 0.7), ("tiny", 0.2)])
def test_beside_the_other_tools(table, name, share):
    options = {"peers": True, "resolution": 0.01, "seconds": SECONDS * share}
    table(step_cost, *models.WORKLOADS[name]("cpu"), title=name, **options)
