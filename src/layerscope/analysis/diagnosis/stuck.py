"""Layers that have stopped passing a signal: dead, saturated or silent."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from ...history import History
from ...sites import shown
from .evidence import Evidence, earliest, lasting_since
from .findings import Finding, Thresholds

_REVIVE = "Try a lower learning rate or a warm-up, check the biases before it, or use a leaky ReLU."
_SQUASHING = {
    "Tanh": (-1, 1),
    "Hardtanh": (-1, 1),
    "RNN": (-1, 1),
    "GRU": (-1, 1),
    "Sigmoid": (0, 1),
    "Hardsigmoid": (0, 1),
}
_HAS_WEIGHTS = re.compile(r"Linear|Conv.*|Embedding|LSTM|GRU|RNN")


def dead(seen: Evidence, limits: Thresholds) -> Iterator[Finding]:
    onsets = lasting_since(seen.zeros >= limits.dead_share, seen.usable, limits.patience)
    for column, totals in enumerate(map(seen.history.channels.get, seen.history)):
        if totals is None or len(totals) < 2:
            continue
        # Idle through the second half of this site's records, or through its last 100.
        records = seen.steps[seen.usable[:, column]]
        idle = (
            totals.last_active < records[-min(max(len(records) // 2, 1), 100)]
            if len(records)
            else []
        )
        if onsets[column] < 0 and np.sum(idle) >= limits.dead_channels * len(totals):
            onsets[column] = min(
                np.searchsorted(seen.steps, np.median(totals.last_active[idle]), "right"),
                len(seen.steps) - 1,
            )

    while (onsets >= 0).any():
        column = earliest(onsets)
        zeros = float(np.nanmean(seen.zeros[onsets[column] :, column]))
        # What follows a dead layer directly inherits its zeros; behind a wholly dead one, all does.
        following = onsets[column:] >= 0
        heirs = column + np.flatnonzero(following if zeros == 1 else following.cumprod())
        step, totals = (
            seen.steps[onsets[column]],
            seen.history.channels.get(seen.history._sites[column]),
        )
        what = (
            f"{seen.called(column)} is dead: {zeros:.1%} of its outputs have been zero since step "
            f"{step}"
        )
        if (
            totals is not None
            and (idle_count := int((totals.last_active < step).sum()))
            and zeros < 1
        ):
            idle_count = max(
                idle_count, int((totals.last_active < seen.steps[len(seen.steps) // 2]).sum())
            )
            what = (
                f"{idle_count} of {len(totals)} channels of {seen.called(column)} are dead, most "
                f"of them since step {step}, and {zeros:.1%} of its outputs are zero"
            )
        yield seen.finding(
            "dead",
            "error" if zeros == 1 else "warning",
            column,
            onsets[column],
            f"{what}. {_REVIVE}",
            heirs,
        )
        onsets[heirs] = -1


def saturated(seen: Evidence, limits: Thresholds) -> Iterator[Finding]:
    """For outputs y between a and b, tanh and sigmoid both have the slope (y - a)(b - y), up to a
    factor. Its mean follows exactly from the moments, whatever the histogram's bins are.
    """
    bounds = np.array([_SQUASHING.get(kind, (np.nan, np.nan)) for kind in seen.types])
    low, high = bounds.T
    slope = ((low + high) * seen.table.mean - low * high - seen.rms**2) / ((high - low) / 2) ** 2
    fits = (seen.table.min >= low) & (seen.table.max <= high)  # Hardtanh may have other limits
    onsets = lasting_since((slope < limits.saturated_slope) & fits, seen.usable, limits.patience)
    # Training itself pushes these layers outwards, so what comes later must be twice as flat.
    flatter = lasting_since(
        (slope < limits.saturated_slope / 2) & fits, seen.usable, limits.patience
    )
    onsets = np.where(onsets == 0, 0, flatter)
    if len(onsets) > 1 and onsets[-1] > 0:  # a model that has learnt to be sure of its answers
        onsets[-1] = -1
    if (onsets >= 0).any():
        column = earliest(onsets)
        left = max(float(np.nanmean(slope[onsets[column] :, column])), 0)
        message = (
            f"{seen.called(column)} is saturated since step {seen.steps[onsets[column]]}: its "
            "outputs sit at their limits, "
            f"where it passes {left:.1%} of the gradient that it could. Scale down the weights or "
            "inputs before it, or normalize them."
        )
        yield seen.finding(
            "saturated", "warning", column, onsets[column], message, np.flatnonzero(onsets >= 0)
        )


def never_ran(history: History) -> list[str]:
    ran = {site.name for site in history}
    modules = dict.fromkeys(
        name for name, kind in history.silent if kind in ("activation", "gradient")
    )
    # MultiheadAttention uses the weights of its out_proj without calling it.
    return [
        n
        for n in modules
        if n not in ran and history.module_types.get(n) != "NonDynamicallyQuantizableLinear"
    ]


def silent(history: History) -> Iterator[Finding]:
    names = never_ran(history)
    weighty = [name for name in names if _HAS_WEIGHTS.fullmatch(history.module_types.get(name, ""))]
    if names:
        name, *others = dict.fromkeys(weighty + names)
        more = (
            f", nor did {len(others)} other watched modules"
            if len(others) > 1
            else f", nor did {shown(others[0])}"
            if others
            else ""
        )
        message = (
            f"{shown(name)} never ran{more}. If that is a surprise, check that the model calls "
            "it, as module(x) and not as module.forward(x)."
        )
        kind = next(kind for other, kind in history.silent if other == name)
        step = int(history.steps[0]) if len(history.steps) else 0
        yield Finding(
            "silent",
            "warning" if weighty or not history else "info",
            name,
            kind,
            step,
            message,
            tuple(others),
        )
