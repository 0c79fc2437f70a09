import pytest

from layerscope.bench import models, step_cost


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("what", "modules", "target"),
    [("every leaf", None, 0.05), ("block outputs", models.Block, 0.005)],
)
def test_a_transformer_of_width_4096(table, report, what, modules, target):
    rows = table(step_cost, *models.wide_transformer("cuda"), modules, seconds=20, title=what)
    report(
        f"width 4,096, {what}: added time", rows["layerscope"]["added"], "{:+.1%}", at_most=target
    )
    report(f"width 4,096, {what}: syncs", rows["layerscope"]["syncs"], "{:g}", at_most=0)
