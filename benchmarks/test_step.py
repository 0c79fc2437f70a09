import pytest

from layerscope.bench import models, tensors, variants
from layerscope.bench.timing import Figure


def added(result, name):
    return Figure.of(result.seconds(name) / result.seconds("bare") - 1)


@pytest.mark.parametrize(
    ("name", "rounds", "target"), [("transformer", 150, 0.015), ("cnn", 400, 0.05)]
)
def test_every_leaf_at_every_step(race, report, name, rounds, target):
    workload = models.WORKLOADS[name]("cpu")
    jobs = {
        "bare": variants.bare(workload),
        "layerscope": variants.watched(workload),
        "channels": variants.watched(workload, channels=True),
        "torch": variants.hooked(workload, tensors.three_calls),
    }
    result = race(jobs, rounds)
    report(f"{name} step, bare", Figure.of(result.seconds("bare") * 1e3), "{:.1f} ms")
    report(f"{name} step, watched", added(result, "layerscope"), "{:+.1%}", at_most=target)
    both = added(result, "channels").median / added(result, "layerscope").median
    report(f"{name} step, watched with channels", added(result, "channels"), "{:+.1%}")
    report(f"{name} step: overhead with channels against without", both, at_most=2)
    report(f"{name} step, mean + std + histc", added(result, "torch"), "{:+.1%}")
