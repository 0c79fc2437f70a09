"""Each benchmark races its variants in one run. A missed target is reported and fails nothing."""

import pytest

from layerscope.bench.timing import Race

FIGURES = []


@pytest.fixture
def race(benchmark):
    def run(variants, rounds, **options):
        contest = Race(variants, **options)
        benchmark.pedantic(contest.round, rounds=rounds)
        return contest

    return run


@pytest.fixture
def report(benchmark):
    def note(what, figure, form="{:.2f}x", at_least=None, at_most=None):
        median, *spread = figure if isinstance(figure, tuple) else [figure]
        measured = form.format(median)
        if spread:
            measured += f" ({' to '.join(map(form.format, spread))})"
        target = ""
        if at_least is not None:
            target = (
                f"at least {form.format(at_least)}: {'met' if median >= at_least else 'MISSED'}"
            )
        if at_most is not None:
            target = f"at most {form.format(at_most)}: {'met' if median <= at_most else 'MISSED'}"
        benchmark.extra_info[what] = {"median": median, "measured": measured, "target": target}
        FIGURES.append((what, measured, target))

    return note


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("medians, with quartiles")
    for row in FIGURES:
        terminalreporter.line("| " + " | ".join(row) + " |")
