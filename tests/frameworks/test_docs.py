import layerscope
from tests.frameworks.launching import launch
from tests.test_docs import programs


def test_the_deepspeed_example_runs_on_two_ranks(tmp_path):
    (script := tmp_path / "example.py").write_text(
        programs(with_frameworks=True)["large-models.md"]
    )
    launch(tmp_path, script, "watch")
    history = layerscope.load(tmp_path / "runs/zero")
    assert history.steps.tolist() == [0, 1, 2, 3]
    assert history["0", "activation"][0].count == 2 * 4 * 32
    assert history["0.weight", "weight"][0].count == 8 * 32
