"""Merges histories across steps, streams and devices."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from .history import History, as_slice, entries
from .sites import execution_order
from .summary import blank, merge_into, require_same_edges


def outline(history: History) -> History:
    """All but the numbers: enough to make room for them."""
    return dataclasses.replace(
        history, table=blank((0, 0), history.table.bins, history.table.bins_range)
    )


def merge(parts: Sequence[History], window: int = 1, cuts: Sequence[int] = ()) -> History:
    """One history from those of different steps or streams, in windows of `window` steps."""
    merged = room_for(parts, window, cuts)
    for part in parts:
        absorb(merged, part)
    return merged


def room_for(parts: Sequence[History], window: int = 1, cuts: Sequence[int] = ()) -> History:
    """An empty history that `absorb` can add each of `parts` to. They may be outlines."""
    first = parts[0]
    sites = execution_order(part.sites for part in parts)
    steps, last_steps = entries(parts, window, cuts)
    return History(
        tuple(sites),
        blank((len(steps), len(sites)), first.table.bins, first.table.bins_range),
        steps,
        last_steps,
        np.zeros(len(steps), bool),
        first.mode,
        tuple(dict.fromkeys(site for part in parts for site in part.watched)),
        {name: kind for part in parts for name, kind in part.module_types.items()},
        replica_groups={s: group for part in parts for s, group in part.replica_groups.items()},
        last_eval_backward=max(part.last_eval_backward for part in parts),
    )


def absorb(target: History, part: History) -> None:
    """Adds `part`, in place, to a history that has all its sites and covers all its steps."""
    require_same_edges(target.table, part.table)
    if not len(part.steps):
        return
    part = part.regrouped(target.steps, target.last_steps)
    rows = np.searchsorted(target.steps, part.steps)
    target.skipped[rows] |= part.skipped
    columns = np.array([target.columns[site] for site in part.sites], np.intp)
    index: Any = as_slice(rows), as_slice(columns)
    if not any(isinstance(axis, slice) for axis in index):
        index = np.ix_(rows, columns)
    merge_into(target.table, index, part.table)
