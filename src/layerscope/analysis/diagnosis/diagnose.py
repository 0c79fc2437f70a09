"""`diagnose`: runs the rules, folds consequences into their causes, and orders what is left."""

from __future__ import annotations

import dataclasses

import numpy as np

from ...data.history import History
from ..choice import require_history
from . import ranges, silent, stuck, trends, updates
from .evidence import Evidence
from .findings import Finding, Findings, Thresholds
from .non_finite import first_non_finite, harmless_so_far

# Among findings that begin in the same step, which can cause which.
_CAUSES = [
    "silent",
    "exploding",
    "vanishing",
    "saturated",
    "dead",
    "spike",
    "update_ratio",
    "non_finite",
    "precision",
    "outliers",
]
_SIGNAL_FAULTS = ("exploding", "vanishing", "saturated", "dead")


def diagnose(history: History, thresholds: Thresholds | None = None) -> list[Finding]:
    """What went wrong in a run, causes before their consequences, and information last.

    >>> import torch, layerscope
    >>> with layerscope.watch(relu := torch.nn.ReLU()) as monitor:
    ...     _ = relu(-torch.ones(8))
    >>> [(found.code, found.severity, found.step) for found in diagnose(monitor.history())]
    [('dead', 'error', 0)]
    """
    require_history(history)
    limits = thresholds or Thresholds()
    if not isinstance(limits, Thresholds):
        raise TypeError(f"thresholds must be a layerscope.Thresholds, got {limits!r}")
    found = list(silent.findings(history, limits))
    healthy = np.ones(len(history.steps), bool)
    if history and (fault := first_non_finite(history, limits)):
        found.append(fault[0])
        healthy[fault[1] :] = False  # from there on, all is its consequence
    if history and healthy.any():
        before = history.take(healthy)
        with np.errstate(all="ignore"):
            found += _apply_rules(before, limits, cut_short=not healthy.all())
    found.sort(
        key=lambda f: (
            f.severity == "info",
            f.step * (f.severity != "info"),
            f.kind == "gradient" and f.code != "non_finite",
            _CAUSES.index(f.code),
        )
    )
    return Findings(_folded(found), _scope(history))


def _scope(history: History) -> str:
    if len(history.steps) == 1 and history.steps[0] == history.last_steps[0]:
        return " in a single step; is monitor.step() called after each?"
    return (
        f" in steps {history.steps[0]} to {history.last_steps[-1]}, {history.mode} mode"
        if history
        else ""
    )


def _apply_rules(history: History, limits: Thresholds, cut_short: bool) -> list[Finding]:
    activation, gradient, update, weight = (
        Evidence(history, kind, cut_short)
        for kind in ("activation", "gradient", "update", "weight")
    )
    found = list(harmless_so_far(history, limits))
    for seen in (activation, gradient):
        rules = [trends.along_depth, trends.over_time, trends.spikes, ranges.precision]
        rules += [stuck.dead, stuck.saturated, ranges.outliers] if seen is activation else []
        found += [finding for rule in rules if seen.names for finding in rule(seen, limits)]
    found += updates.ratios(update, weight, limits)
    if history.mode == "train" or update.names:
        found += updates.motionless(update, weight, set(silent.never_ran(history)), limits)
    return found


def _folded(ordered: list[Finding]) -> list[Finding]:
    kept: list[Finding] = []
    for finding in ordered:
        cause = next((i for i, earlier in enumerate(kept) if _explains(earlier, finding)), None)
        if cause is None:
            kept.append(finding)
        else:
            heirs = dict.fromkeys((*kept[cause].also, finding.name, *finding.also))
            heirs.pop(kept[cause].name, None)
            kept[cause] = dataclasses.replace(kept[cause], also=tuple(heirs))
    return kept


def _explains(cause: Finding, effect: Finding) -> bool:
    if effect.code == "spike" and cause.severity != "info":
        return cause.code == "exploding" or (
            cause.code in ("spike", "dead") and cause.step == effect.step
        )
    if effect.code in ("exploding", "vanishing"):
        same = (cause.code, cause.kind) == (effect.code, effect.kind)
        return same or (
            effect.kind == "gradient"
            and cause.kind == "activation"
            and cause.code in _SIGNAL_FAULTS
        )
    return False
