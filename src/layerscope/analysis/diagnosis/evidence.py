"""The arrays that every rule reads, worked out once: entries by sites, for one kind."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from ...data.history import History
from ...data.sites import shown
from ...data.summary import Array, Summary, share
from .findings import Finding


class Evidence:
    def __init__(self, history: History, kind: str, is_cut_short: bool) -> None:
        self.history = history.select(kind=kind)
        self.kind = kind
        self.is_cut_short = is_cut_short  # by a NaN or Inf
        self.table = self.history.table
        self.steps = history.steps
        self.names = [site.name for site in self.history]
        self.types = [history.module_types.get(name, "") for name in self.names]
        self.channels = [history.channels.get(site) for site in self.history.sites]
        # A skipped step's gradients were not used.
        self.usable = self.table.count > 0
        if "gradient" in kind or kind == "update":
            self.usable &= ~history.skipped[:, None]

    @cached_property
    def rms(self) -> Array:
        return np.where(self.usable, self.table.rms, np.nan)

    @cached_property
    def zeros(self) -> Array:
        return np.where(self.usable, share(self.table.zeros, self.table.count), np.nan)

    @cached_property
    def total(self) -> Summary:
        """Of each site's usable entries."""
        return self.history.take(np.asarray(self.usable.any(axis=1))).table.total()

    def called(self, column: int) -> str:
        name, kind = shown(self.names[column]), self.types[column]
        return f"{name} ({kind})" if kind and "Parameter" not in kind else name

    def finding(
        self,
        code: str,
        severity: str,
        column: int,
        entry: int,
        message: str,
        also: Iterable[int] = (),
    ) -> Finding:
        others = tuple(self.names[other] for other in also if other != column)
        if others:
            listed = ", ".join(map(shown, others[:3]))
            if len(others) > 3:
                listed += f" and {len(others) - 3} more"
            message += f" Also affected: {listed}."
        return Finding(
            code, severity, self.names[column], self.kind, int(self.steps[entry]), message, others
        )


def lasting_since(holds: Array, known: Array, patience: int) -> Array:
    """For each column, the entry from which `holds` was true whenever `known`, to the end; else -1.

    That must be for `patience` entries, or for all that there are.
    """
    entries = np.arange(len(holds))[:, None]
    last_false = np.where(known & ~holds, entries, -1).max(axis=0, initial=-1)
    run = known & (entries > last_false)
    enough = run.sum(axis=0) >= np.clip(known.sum(axis=0), 1, patience)
    return np.where(enough, run.argmax(axis=0), -1)


def earliest(onsets: Array) -> int:
    """The column whose onset comes first; among equals, the first in execution order."""
    return int(np.where(onsets >= 0, onsets, np.iinfo(np.intp).max).argmin())
