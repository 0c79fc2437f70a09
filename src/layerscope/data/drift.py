"""Compares the weights of ranks that may hold replicas, while their histories are merged."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from .history import Drift, History
from .summary import MOMENTS, Array

_ROUNDING = 1e-12
_NEVER = np.iinfo(np.int64).max


class DriftFinder:
    def __init__(self) -> None:
        # By step, and then by a set of weights: the moments of the first rank that had them.
        self._first: dict[int, dict[object, tuple[int, Array]]] = defaultdict(dict)
        self._equal_at: dict[str, int] = {}
        self._found: dict[str, Drift] = {}

    def add(self, history: History, rank: int) -> None:
        groups = history.replica_groups
        for group in {group for site, group in groups.items() if site.kind == "weight"}:
            is_own = [site.kind == "weight" and groups.get(site) == group for site in history]
            self._add_group(history.take(sites=np.array(is_own, bool)), group, rank)

    def forget_before(self, step: int) -> None:
        for old in [old for old in self._first if old < step]:
            del self._first[old]

    def result(self) -> dict[str, Drift]:
        return {
            name: drift._replace(was_equal=self._equal_at.get(name, _NEVER) < drift.step)
            for name, drift in self._found.items()
        }

    def _add_group(self, weights: History, group: int, rank: int) -> None:
        table, steps = weights.table, weights.steps
        if not table.size:
            return
        mine = np.stack([table.fields[name] for name in MOMENTS], axis=-1)
        mine[table.fields["finite"] == 0] = np.nan
        theirs = np.full_like(mine, np.nan)
        key = group, hash(weights.sites)
        for row, step in enumerate(steps.tolist()):
            first_rank, moments = self._first[step].setdefault(key, (rank, mine[row]))
            if first_rank != rank:
                theirs[row] = moments
        with np.errstate(all="ignore"):
            gaps = abs(mine - theirs).max(axis=-1) / table.rms
        # Shards of a constant, such as a new bias, are equal without being replicas.
        equal = (gaps <= _ROUNDING) & (table.fields["deviation"] > 0)
        for column in np.flatnonzero(equal.any(axis=0)):
            name, step = weights.sites[column].name, int(steps[equal[:, column].argmax()])
            self._equal_at[name] = min(step, self._equal_at.get(name, step))
        apart = (gaps > _ROUNDING) & np.isfinite(gaps)
        for column in np.flatnonzero(apart.any(axis=0)):
            name, own = weights.sites[column].name, gaps[apart[:, column], column]
            step = int(steps[apart[:, column].argmax()])
            found = Drift(step, rank, float(own[0]), float(own.max()), False)
            other = self._found.get(name, found)
            largest = max(found.largest_gap, other.largest_gap)
            self._found[name] = min(found, other)._replace(largest_gap=largest)
