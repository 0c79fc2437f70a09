"""Merges histories across steps, streams and ranks."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from .history import History, as_slice
from .sites import Site, execution_order
from .summary import MOMENTS, Array, blank, erase, merge_groups, merge_into, require_same_edges

_MIX = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio: odd, and well mixed


def outline(history: History) -> History:
    """All but the numbers: enough to make room for them."""
    return dataclasses.replace(
        history, _table=blank((0, 0), history._table.bins, history._table.bins_range)
    )


def merge(parts: Sequence[History], window: int = 1) -> History:
    """One history from those of different steps or streams, in windows of `window` steps."""
    merged = room_for(parts, window)
    for part in parts:
        absorb(merged, part)
    return merged


def room_for(parts: Sequence[History], window: int = 1) -> History:
    """An empty history that `absorb` can add each of `parts` to. They may be outlines."""
    first = parts[0]
    sites = execution_order(part._sites for part in parts)
    steps, last_steps = entries(parts, window)
    return History(
        tuple(sites),
        blank((len(steps), len(sites)), first._table.bins, first._table.bins_range),
        steps,
        last_steps,
        np.zeros(len(steps), bool),
        first.mode,
        tuple(dict.fromkeys(site for part in parts for site in part._watched)),
        {name: kind for part in parts for name, kind in part.module_types.items()},
        _replica_groups={s: group for part in parts for s, group in part._replica_groups.items()},
    )


def entries(parts: Sequence[History], window: int) -> tuple[Array, Array]:
    """The first and last steps of entries, after merging those that touch a common window."""
    steps = np.concatenate([part.steps for part in parts])
    last_steps = np.concatenate([part.last_steps for part in parts])
    if not len(steps):
        return steps, last_steps
    order = np.argsort(steps, kind="stable")
    steps, reach = steps[order], np.maximum.accumulate(last_steps[order])
    is_new = np.r_[True, steps[1:] // window > reach[:-1] // window]
    return steps[is_new], reach[np.r_[is_new[1:], True]]


def absorb(target: History, part: History) -> None:
    """Adds `part`, in place, to a history that has all its sites and covers all its steps."""
    require_same_edges(target._table, part._table)
    if not len(part.steps):
        return
    rows = np.searchsorted(target.steps, part.steps, side="right") - 1
    target.skipped[rows[part.skipped]] = True
    rows, starts = np.unique(rows, return_index=True)
    table = part._table if len(rows) == len(part.steps) else merge_groups(part._table, starts)
    columns = np.array([target._columns[site] for site in part._sites], np.intp)
    index: Any = as_slice(rows), as_slice(columns)
    if not any(isinstance(axis, slice) for axis in index):
        index = np.ix_(rows, columns)
    merge_into(target._table, index, table)


class ReplicaFilter:
    """Counts once what several ranks hold in full, with no collective during the training.

    A plain tensor does not say whether it is a replica. So a site that may be one names the group
    of ranks that could share it, and summaries that agree to the bit within a group count once.
    """

    def __init__(self) -> None:
        self._seen: dict[int, set[int]] = defaultdict(set)  # fingerprints, by step
        self._salts: dict[tuple[Site, int], int] = {}

    def erase_replicas(self, part: History) -> None:
        groups = part._replica_groups
        columns = [column for column, site in enumerate(part) if site in groups]
        if not columns:
            return
        salts = [
            self._salts.setdefault((s, groups[s]), len(self._salts)) for s in part if s in groups
        ]
        prints = np.array(salts, np.uint64)
        for name in ("finite", "nans", *MOMENTS):
            bits = part._table._fields[name][:, columns].view(np.uint64)
            prints = (prints ^ (prints >> np.uint64(31))) * _MIX + bits
        repeated = np.zeros(part._table._shape, bool)
        for row, (step, mine) in enumerate(zip(part.steps.tolist(), prints.tolist(), strict=True)):
            repeated[row, columns] = [value in self._seen[step] for value in mine]
            self._seen[step].update(mine)
        erase(part._table, repeated)

    def forget_before(self, step: int) -> None:
        for old in [old for old in self._seen if old < step]:
            del self._seen[old]
