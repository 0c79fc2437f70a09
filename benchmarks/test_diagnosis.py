"""Hits, false alarms and time. The rules were tuned on seed 0, so it is not among these."""

import time

import pytest

import layerscope
from benchmarks import planted
from benchmarks.bugs import cases, healthy
from tests.analysis.synthetic import large_history

SEEDS = (1, 2, 3)


@pytest.mark.parametrize(
    ("group", "bugs"), [("set aside", cases.SET_ASIDE), ("tuned on", cases.TUNED_ON)]
)
def test_reported_bugs(benchmark, report, group, bugs):
    outcomes = benchmark.pedantic(lambda: [cases.outcome(bug, seed=1) for bug in bugs])
    found = [one for one in outcomes if one.alone or one.by_comparison]
    total = f"{{}} of {len(bugs)}"
    report(f"bugs {group}: found from the broken run alone", sum(o.alone for o in outcomes), total)
    report(f"bugs {group}: found so, or placed by `compare`", len(found), total)
    placed = sum(one.is_placed for one in found)
    report(f"bugs {group}: the first finding names a right place", placed, f"{{}} of {len(found)}")
    for bug, one in zip(bugs, outcomes, strict=True):
        if not (one.alone and one.is_placed):
            print(bug.title, one)


def test_sound_recipes(benchmark, report):
    def diagnosed():
        runs = (recipe.train(seed) for recipe in healthy.RECIPES.values() for seed in SEEDS)
        return [layerscope.diagnose(run) for run in runs]

    found = benchmark.pedantic(diagnosed)
    alarmed = [one for one in found if any(finding.severity != "info" for finding in one)]
    what = f"{len(healthy.RECIPES)} sound recipes with three seeds"
    report(f"{what}: runs with a warning or error", len(alarmed), f"{{}} of {len(found)}")
    report(f"{what}: the most findings of any kind in one run", max(map(len, found)), "{}")
    print(alarmed)


def test_planted_faults(benchmark, report):
    def hits():
        runs = (
            (fault, planted.train(model, seed, **planted.FAULTS[fault][2]))
            for fault in planted.FAULTS
            for model in planted.MODELS
            for seed in SEEDS
        )
        return sum(planted.names_the_cause(fault, layerscope.diagnose(run)) for fault, run in runs)

    total = len(planted.FAULTS) * len(planted.MODELS) * len(SEEDS)
    report("planted faults, tuned on: named first", benchmark.pedantic(hits), f"{{}} of {total}")


def test_gradients_too_small_for_float16(benchmark, report):
    """Information, since a float32 run is none the worse: so it need not come first."""

    def hits():
        runs = (
            planted.train(m, seed, 5, loss_factor=1e-6) for m in planted.MODELS for seed in SEEDS
        )
        return sum(
            planted.underflows_float16(layerscope.diagnose(run, formats="float16")) for run in runs
        )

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
    report("their healthy runs with a warning or error", len(found), "{} of 24")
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
