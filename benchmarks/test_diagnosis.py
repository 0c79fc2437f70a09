"""Hits, false alarms and time. The rules were tuned on seed 0, so it is not among these."""

import time

import pytest

import layerscope
from benchmarks import planted
from tests.analysis.synthetic import large_history

SEEDS = (1, 2, 3)


@pytest.mark.parametrize("fault", planted.FAULTS)
def test_planted_faults(benchmark, report, fault):
    def hits():
        runs = (
            planted.train(model, seed, **planted.FAULTS[fault][2])
            for model in planted.MODELS
            for seed in SEEDS
        )
        return sum(planted.names_the_cause(fault, layerscope.diagnose(run)) for run in runs)

    report(f"named first: {fault}", benchmark.pedantic(hits), "{} of 12")


def test_gradients_too_small_for_float16(benchmark, report):
    """Information, since a float32 run is none the worse: so it need not come first."""

    def hits():
        runs = (
            planted.train(m, seed, 5, loss_factor=1e-6) for m in planted.MODELS for seed in SEEDS
        )
        return sum(planted.underflows_float16(layerscope.diagnose(run)) for run in runs)

    report("found: a loss scaled by 1e-6", benchmark.pedantic(hits), "{} of 12")


def test_healthy_runs(benchmark, report):
    def alarms():
        runs = (
            planted.train(m, seed, 300, sgd=sgd)
            for m in planted.MODELS
            for seed in SEEDS
            for sgd in (False, True)
        )
        return [found for found in map(planted.alarms, runs) if found]

    found = benchmark.pedantic(alarms)
    report("healthy runs with a warning or error", len(found), "{} of 24")
    print(found)


@pytest.mark.parametrize("name", ["distilgpt2", "resnet-50"])
def test_fine_tuning(benchmark, report, name):
    found = planted.alarms(benchmark.pedantic(planted.fine_tune, [name, 40]))
    report(f"warnings and errors in 40 steps of fine-tuning {name}", len(found), "{}")
    print(found)


def test_1000_sites_by_1000_steps(benchmark, report):
    history, diagnose = large_history(1000, 1000), layerscope.diagnose
    began = time.perf_counter()
    benchmark.pedantic(diagnose, [history])
    report("diagnose on 1,000 sites by 1,000 steps", time.perf_counter() - began, "{:.1f} s")
