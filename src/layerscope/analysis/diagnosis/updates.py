"""Updates that are far too large or too small for their weights, and weights that never move."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from ...data.sites import FROZEN, shown
from .evidence import Evidence, lasting_since
from .findings import Finding, Thresholds


def ratios(updates: Evidence, weights: Evidence, limits: Thresholds) -> Iterator[Finding]:
    """Judged on weight matrices alone: a bias that starts at 0 is at first all update."""
    position = {name: column for column, name in enumerate(weights.names)}
    columns = np.array(
        [
            c
            for c, name in enumerate(updates.names)
            if name in position and "bias" not in name.rpartition(".")[2]
        ],
        np.intp,
    )
    if not len(columns):
        return
    sizes = weights.rms[:, [position[updates.names[column]] for column in columns]]
    ratio = updates.rms[:, columns] / np.where(sizes > 0, sizes, np.nan)
    known = ratio > 0
    # A rate that is too high soon inflates the weights and so hides itself. Any one step counts
    # if it moves most matrices that far; one matrix alone must keep it up.
    is_large = ratio > limits.large_update
    most = np.flatnonzero(is_large.sum(axis=1) > known.sum(axis=1) / 2)
    alone = lasting_since(ratio > limits.large_update / 2, known, 10)
    alone[known.sum(axis=0) < 10] = -1
    all_small = np.c_[((ratio < limits.small_update) == known).all(axis=1)]
    (small,) = lasting_since(all_small, np.c_[known.any(axis=1)], len(ratio) // 2 + 1)

    def report(entry: int, chosen: np.ndarray, verdict: str, remedy: str) -> Finding:
        worst = chosen[np.abs(np.log(ratio[entry, chosen] / 1e-3)).argmax()]
        # A weight is read after its update, so the ratio levels off near 1.
        share = ratio[entry, worst]
        how_far = f"{share:.2g} of its size" if share < 0.7 else "about its whole size or more"
        message = (
            f"Updates are far too {verdict} at step {updates.steps[entry]}: "
            f"{updates.called(columns[worst])} moved by {how_far}, "
            f"where about 1e-3 is usual. {remedy} the learning rate."
        )
        return updates.finding(
            "update_ratio", "warning", columns[worst], entry, message, columns[chosen]
        )

    if len(most):
        yield report(most[0], np.flatnonzero(is_large[most[0]]), "large", "Lower")
    elif (alone >= 0).any():
        entry = alone[alone >= 0].min()
        yield report(entry, np.flatnonzero(alone == entry), "large", "Lower")
    elif small >= 0:
        yield report(small, np.flatnonzero(known[small]), "small", "Raise")


def motionless(
    updates: Evidence, weights: Evidence, excused: Collection[str], limits: Thresholds
) -> Iterator[Finding]:
    """By the updates where they were recorded, else by a weight's summary never changing."""
    moved = {
        name: bool((rms > 0).any()) for name, rms in zip(updates.names, updates.rms.T, strict=True)
    }
    table = weights.table
    changed = (
        np.any(
            [
                np.fmax.reduce(v) != np.fmin.reduce(v)
                for v in (table.mean, weights.rms, table.min, table.max)
            ],
            axis=0,
        )
        if weights.names
        else []
    )
    seen = weights if weights.names else updates
    was_stepped = (seen.usable & ~seen.history.skipped[:, None]).sum(axis=0) >= limits.patience
    still = [
        column
        for column, name in enumerate(seen.names)
        if was_stepped[column]
        and not moved.get(name, False)
        and not (weights.names and changed[column])
        and name.rpartition(".")[0] not in excused
    ]
    frozen = [column for column in still if seen.types[column] == FROZEN]
    if stuck := [column for column in still if column not in frozen]:
        message = (
            f"{shown(seen.names[stuck[0]])} never moved. Check that the optimizer has it, that a "
            "gradient reaches it, and that the learning rate is not lost to rounding."
        )
        yield seen.finding("update_ratio", "warning", stuck[0], 0, message, stuck)
    if frozen:
        message = (
            f"{shown(seen.names[frozen[0]])} never moved, since it does not require a gradient."
        )
        yield seen.finding("update_ratio", "info", frozen[0], 0, message, frozen)
