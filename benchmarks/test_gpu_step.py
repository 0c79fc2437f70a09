import pytest

from layerscope.bench import models, step_cost


@pytest.mark.gpu
@pytest.mark.parametrize("every", [1, "auto"])
def test_a_transformer_of_width_4096(table, every):
    title = f"width 4,096, every={every}"
    workload = models.wide_transformer("cuda")
    rows = table(step_cost, *workload, every=every, resolution=0.0025, seconds=40, title=title)
    assert rows["layerscope"]["syncs"] == 0
