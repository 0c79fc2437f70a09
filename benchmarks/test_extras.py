"""What alerts, incidents and the kind `attention` add to a step that is already watched."""

import threading
import time

import pytest

from benchmarks.test_step import SECONDS
from layerscope.bench import models, variants
from layerscope.bench.timing import Race


def test_alerts_and_incidents(benchmark, report, tmp_path):
    task = variants.Task(models.transformer())
    options = {"plain": {}, "control": {}, "alerts": {"alerts": True}}
    options["incidents"] = {"incidents": tmp_path}
    made = {name: variants.watched(task, every="auto", **own) for name, own in options.items()}
    race = Race({name: variant.step for name, variant in made.items()}, least_seconds=0)
    pairs = dict.fromkeys(("alerts", "incidents", "control"), "plain")
    benchmark.pedantic(race.run_until, (pairs, 0.0025, 16, SECONDS))
    for variant in made.values():
        variant.close()
    for name in pairs:
        added = race.added(name, "plain", 16)
        report(f'{name}: time added to `every="auto"` (95% interval)', added, "{:+.2%}")


@pytest.mark.parametrize("alerts", [False, True])
def test_the_work_of_background_threads(benchmark, report, alerts):
    """In a race it falls into every variant's turns alike, so it is measured apart."""
    earlier = set(threading.enumerate())
    variant = variants.watched(variants.Task(models.transformer()), every="auto", alerts=alerts)
    threads = [one for one in set(threading.enumerate()) - earlier if one.name == "layerscope"]
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threads]

    def share():
        began, used = time.perf_counter(), sum(map(time.clock_gettime, clocks))
        for _ in range(360):
            variant.step()
        return (sum(map(time.clock_gettime, clocks)) - used) / (time.perf_counter() - began)

    what = f"`alerts={alerts}`: processor time of background threads, against the steps' time"
    report(what, benchmark.pedantic(share), "{:.2%}")
    variant.close()


def test_attention(benchmark, report):
    task = variants.Task(models.transformer())
    attending = variants.watched(task, kinds=("activation", "gradient", "attention"))
    race = Race({"plain": variants.watched(task).step, "attention": attending.step})
    benchmark.pedantic(race.run_until, ({"attention": "plain"}, 0.005, 1, SECONDS / 4))
    assert any(kind == "attention" for _, kind in attending.history())
    added = race.added("attention", "plain")
    report("`attention`: time added to a recorded step (95% interval)", added, "{:+.2%}")
