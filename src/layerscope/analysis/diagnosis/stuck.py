"""Layers that have stopped passing a signal: dead or saturated."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...data.sites import without_path
from ...data.summary import Array
from .evidence import Evidence, earliest, lasting_since
from .findings import Finding, Thresholds

_REVIVE = "Try a lower learning rate or a warm-up, check the biases before it, or use a leaky ReLU."
_SOON = 10  # recorded steps
_SQUASHING = {
    "Tanh": (-1, 1),
    "Hardtanh": (-1, 1),
    "RNN": (-1, 1),
    "GRU": (-1, 1),
    "Sigmoid": (0, 1),
    "Hardsigmoid": (0, 1),
}


def dead(seen: Evidence, limits: Thresholds) -> Iterator[Finding]:
    onsets = lasting_since(seen.zeros >= limits.dead_share, seen.usable, limits.patience)
    is_total = lasting_since(seen.zeros == 1, seen.usable, limits.patience) >= 0
    for column in np.flatnonzero(onsets < 0).tolist():
        onsets[column] = _onset_by_channels(seen, column, limits)
    # A further output that never was anything but zeros is a stand-in, as for a bias or a loss.
    is_further = [name.endswith("]") and without_path(name) in seen.columns for name in seen.names]
    onsets[(seen.total.zeros == seen.total.count) & is_further] = -1

    while (onsets >= 0).any():
        column = earliest(onsets)
        entry, behind = onsets[column], onsets[column:]
        # What follows a dead layer directly inherits its zeros; behind a wholly dead one, all does.
        # And what dies right after it has the same cause.
        inherits = is_total[column] | np.logical_and.accumulate(behind >= 0)
        heirs = column + np.flatnonzero((behind >= 0) & (inherits | (behind <= entry + _SOON)))
        severity = "error" if is_total[heirs].any() else "warning"
        message = f"{_how_dead(seen, column, entry)}. {_REVIVE}"
        yield seen.finding("dead", severity, column, entry, message, heirs)
        onsets[heirs] = -1


def _idle_channels(seen: Evidence, column: int) -> Array:
    """The last active step of each channel that was idle through the second half of this site's
    records, or through its last 100.
    """
    totals, records = seen.channels[column], seen.steps[seen.usable[:, column]]
    if totals is None or len(totals) < 2 or not len(records):
        return np.zeros(0, np.int64)
    since = records[-min(max(len(records) // 2, 1), 100)]
    return totals.last_active[totals.last_active < since]


def _onset_by_channels(seen: Evidence, column: int, limits: Thresholds) -> int:
    idle = _idle_channels(seen, column)
    if not len(idle) or len(idle) < limits.dead_channels * len(seen.channels[column] or ()):
        return -1
    return min(int(np.searchsorted(seen.steps, np.median(idle), "right")), len(seen.steps) - 1)


def _how_dead(seen: Evidence, column: int, entry: int) -> str:
    zeros, step = float(np.nanmean(seen.zeros[entry:, column])), seen.steps[entry]
    share = "all" if zeros == 1 else f"{min(zeros, 0.999):.1%}"
    idle, width = _idle_channels(seen, column), len(seen.channels[column] or ())
    span = (
        f"were zero from step {step} to {seen.steps[-1]}"
        if seen.is_cut_short
        else f"have been zero since step {step}"
    )
    if zeros < 1 and len(idle):
        return (
            f"{len(idle)} of {width} channels of {seen.called(column)} are dead, and {share} of "
            f"its outputs {span}"
        )
    return f"{seen.called(column)} is dead: {share} of its outputs {span}"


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
