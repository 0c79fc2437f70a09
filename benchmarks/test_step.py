import pytest

from layerscope.bench import models, step_cost, variants
from layerscope.bench.timing import Figure


@pytest.mark.parametrize(
    ("name", "seconds", "target"), [("transformer", 180, 0.015), ("cnn", 90, 0.05)]
)
def test_every_leaf_at_every_step(table, report, name, seconds, target):
    workload = models.WORKLOADS[name]("cpu")
    rows = table(step_cost, *workload, channels=True, compiled=True, seconds=seconds, title=name)
    plain, with_channels = rows["layerscope"]["added"], rows["layerscope, channels"]["added"]
    report(f"{name}: added time", plain, "{:+.1%}", at_most=target)
    report(
        f"{name}: added time with channels, against without",
        with_channels.median / plain.median,
        at_most=2,
    )


def test_a_plain_read_of_the_same_tensors(race, report):
    """The floor for any tool that looks at every value."""
    task = variants.Task(models.cnn())
    summed = variants.hooked(task, lambda site, step, x: x.sum())
    result = race({"bare": variants.bare(task).step, "sum": summed}, 200)
    added = Figure.of(result.seconds("sum") / result.seconds("bare") - 1)
    report("cnn: added time of hooks that only call torch.sum", added, "{:+.1%}")


def test_host_time_for_each_layer(race, report):
    workload = models.tiny_layers()
    task, empty = variants.Task(workload), variants.twin(workload.model)

    def on_gradient(gradient):
        pass

    def on_output(module, args, output):
        output.register_hook(on_gradient)

    for layer in empty:
        layer.register_forward_hook(on_output)
    jobs = {
        "bare": variants.bare(task).step,
        "empty hooks": lambda: workload.step(empty),
        "recorded": variants.watched(task).step,
        "skipped": variants.watched(variants.Task(workload, every=10**9)).step,
    }
    result = race(jobs, 400, least_seconds=0.015)
    added = {name: result.seconds(name) - result.seconds("bare") for name in jobs}
    unit = Figure.of(added["empty hooks"]).median
    for name in ("empty hooks", "recorded"):
        report(
            f"host time for a layer: {name}", Figure.of(added[name] / len(empty) * 1e6), "{:.1f} µs"
        )
    for name, target in (("recorded", 1.5), ("skipped", 0.5)):
        report(
            f"host time on a {name} step, against empty hooks",
            Figure.of(added[name] / unit),
            at_most=target,
        )
