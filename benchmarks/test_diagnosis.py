"""Hits, false alarms and time. The rules were tuned on seed 0, so it is not among these."""

import ast
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pytest

import layerscope
from benchmarks import planted, scripts
from benchmarks.bugs import cases, healthy, recipes
from tests.analysis.synthetic import large_history

SEEDS = (1, 2, 3)


@pytest.mark.parametrize(
    ("folder", "title"), [("tuned_on", "earlier bug scripts"), ("held_out", "later bug scripts")]
)
def test_bug_scripts(benchmark, report, tmp_path, folder, title):
    """A bug with no place in the model counts as placed if `compare` tells the runs apart."""

    def outcome(script):
        tree = ast.parse(script.read_text()).body
        places = next(
            ast.literal_eval(n.value)
            for n in tree
            if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == "PLACES"
        )
        broken = scripts.watched(tmp_path / f"{script.stem}-broken", script)
        fixed = scripts.watched(tmp_path / f"{script.stem}-fixed", script, "--fixed")
        apart = [
            f for f in layerscope.compare(fixed.history, broken.history) if f.severity != "info"
        ]
        is_placed = bool(apart) and any(fnmatchcase(apart[0].name, one) for one in places or "*")
        print(script.stem, places, *broken.alarms, "fixed:", *fixed.alarms, *apart[:1], sep="\n  ")
        return (
            bool(broken.alarms and not fixed.alarms),
            is_placed,
            bool(places),
            bool(fixed.alarms),
        )

    found = sorted((Path(__file__).parent / "bugs" / folder).glob("[a-z]*.py"))
    with ThreadPoolExecutor(2) as pool:
        alone, placed, has_place, false = np.array(
            benchmark.pedantic(lambda: list(pool.map(outcome, found)))
        ).T
    total = f"{{}} of {len(found)}"
    report(f"{title}, defaults: detected from the broken run alone", alone.sum(), total)
    report(f"{title}, defaults: placed by `compare`", placed.sum(), total)
    what = f"{title} that have a place in the model: placed by `compare`"
    report(what, placed[has_place].sum(), f"{{}} of {has_place.sum()}")
    report(f"{title}: fixed runs with a warning or error", false.sum(), total)


@pytest.mark.parametrize(
    ("title", "options"), [("defaults", recipes.DEFAULTS), ("all kinds at every step", {})]
)
def test_reported_bugs(benchmark, report, title, options):
    outcomes = benchmark.pedantic(lambda: [cases.outcome(bug, 1, **options) for bug in cases.BUGS])
    what, total = f"bugs tuned on, {title}", f"{{}} of {len(outcomes)}"
    report(f"{what}: detected from the broken run alone", sum(o.alone for o in outcomes), total)
    report(f"{what}: placed by `compare`", sum(o.by_comparison for o in outcomes), total)
    for bug, one in zip(cases.BUGS, outcomes, strict=True):
        if not (one.alone and one.is_placed):
            print(bug.title, *one.findings, sep="\n  ")


def test_healthy_recipes(benchmark, report):
    def diagnosed():
        runs = (recipe.train(seed) for recipe in healthy.RECIPES.values() for seed in SEEDS)
        return [layerscope.diagnose(run) for run in runs]

    found = benchmark.pedantic(diagnosed)
    alarmed = [one for one in found if any(finding.severity != "info" for finding in one)]
    what = f"{len(healthy.RECIPES)} healthy recipes with three seeds"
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
