"""What a run recorded: a summary for each site at each step, as plain NumPy data."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .sites import KINDS, Site, execution_order, matching, suggestion
from .summary import Array, Summary, blank, merge_groups, merge_into, require_same_edges

MODES = ("train", "eval")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class History(Mapping[tuple[str, str], Summary]):
    """Maps `(name, kind)`, in execution order, to a `Summary` with one entry for each of `steps`.

    Where a site did not run in a step, its count there is 0 and its moments are NaN.

    >>> import torch, layerscope
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
    >>> with layerscope.watch(model, every=2) as monitor:
    ...     for _ in range(5):
    ...         model(torch.ones(3, 4)).sum().backward()
    ...         monitor.step()
    >>> history = monitor.history()
    >>> history.steps, history["1", "activation"].count
    (array([0, 2, 4]), array([24, 24, 24]))
    """

    _sites: tuple[Site, ...]
    _table: Summary  # steps by sites
    steps: Array
    """The step of each entry, or the first one where an entry is a window of merged steps."""
    last_steps: Array
    """The last step of each entry."""
    skipped: Array
    """Whether a GradScaler skipped the optimizer in this entry's step, or in one of its steps."""
    mode: str
    _watched: tuple[Site, ...] = ()
    module_types: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The class name of each watched module."""

    @property
    def silent(self) -> list[Site]:
        """The watched sites that never fired."""
        return [site for site in self._watched if site not in self._columns]

    def select(self, name: str = "*", kind: str | None = None) -> History:
        """The sites with this name, or that match this glob, and are of this kind.

        >>> history = getfixture("history")
        >>> list(history.select("[01]", "gradient"))
        [Site(name='1', kind='gradient'), Site(name='0', kind='gradient')]
        """
        if kind is not None and kind not in KINDS:
            raise ValueError(f"unknown kind {kind!r}; choose from {', '.join(KINDS)}")
        pool = [site for site in (*self._sites, *self.silent) if kind in (None, site.kind)]
        names = set(matching((site.name for site in pool), name))
        wanted = {site for site in pool if site.name in names}
        columns = [column for column, site in enumerate(self._sites) if site in wanted]
        return dataclasses.replace(
            self,
            _sites=tuple(self._sites[column] for column in columns),
            _table=self._table[:, _as_slice(np.array(columns, np.intp))],
            _watched=tuple(site for site in self._watched if site in wanted),
        )

    def coarsen(self, window: int) -> History:
        """Merges steps 0 to window - 1, then window to 2 * window - 1, and so on.

        >>> getfixture("history").coarsen(4).steps
        array([0, 4])
        """
        return merge([self], whole_number("window", window))

    def __getitem__(self, site: tuple[str, str]) -> Summary:
        if site not in self._columns:
            raise KeyError(self._why_missing(site))
        summary = self._table[:, self._columns[site]]
        summary.steps = self.steps
        return summary

    def __contains__(self, site: object) -> bool:
        return site in self._columns

    def __iter__(self) -> Iterator[Site]:
        return iter(self._sites)

    def __len__(self) -> int:
        return len(self._sites)

    def __repr__(self) -> str:
        span = f"steps {self.steps[0]} to {self.last_steps[-1]}" if len(self.steps) else "no steps"
        return f"<History of {len(self)} sites, {span}, {self.mode} mode>"

    @cached_property
    def _columns(self) -> dict[tuple[str, str], int]:
        return {site: column for column, site in enumerate(self._sites)}

    @property
    def _nbytes(self) -> int:
        return sum(values.nbytes for values in self._table._fields.values())

    def _why_missing(self, site: Any) -> str:
        if not (isinstance(site, tuple) and len(site) == 2):
            return f"expected a (name, kind) pair, as in history[{site!r}, 'activation']"
        name, kind = site
        if site in self._watched:
            return f"{kind} of {name!r} is watched but never fired in {self.mode} mode"
        if kinds := [other.kind for other in self if other.name == name]:
            return f"no {kind!r} was recorded for {name!r}, only {', '.join(kinds)}"
        return f"no site is named {name!r}; {suggestion(str(name), (site.name for site in self))}"


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def check_mode(mode: str | None) -> None:
    if mode is not None and mode not in MODES:
        raise ValueError(f"mode must be 'train', 'eval' or None, got {mode!r}")


def empty_history(bins: int, bins_range: tuple[float, float], mode: str) -> History:
    steps = np.zeros(0, np.int64)
    return History((), blank((0, 0), bins, bins_range), steps, steps, np.zeros(0, bool), mode)


def history_of_calls(site: Site, calls: Summary, mode: str) -> History:
    """For tools that record call by call: call n is step n."""
    steps = np.arange(len(calls.count))
    return History((site,), calls[:, None], steps, steps, np.zeros(len(steps), bool), mode)


def merge(parts: Sequence[History], window: int = 1) -> History:
    """One history from those of different steps, streams or ranks, in windows of `window` steps."""
    first = parts[0]
    sites = execution_order(part._sites for part in parts)
    steps, last_steps = entries(
        np.concatenate([part.steps for part in parts]),
        np.concatenate([part.last_steps for part in parts]),
        window,
    )
    merged = History(
        tuple(sites),
        blank((len(steps), len(sites)), first._table.bins, first._table.bins_range),
        steps,
        last_steps,
        np.zeros(len(steps), bool),
        first.mode,
        tuple(dict.fromkeys(site for part in parts for site in part._watched)),
        {name: kind for part in parts for name, kind in part.module_types.items()},
    )
    for part in parts:
        absorb(merged, part)
    return merged


def entries(steps: Array, last_steps: Array, window: int) -> tuple[Array, Array]:
    """The first and last steps of entries, after merging those that touch a common window."""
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
    index: Any = _as_slice(rows), _as_slice(columns)
    if not any(isinstance(axis, slice) for axis in index):
        index = np.ix_(rows, columns)
    merge_into(target._table, index, table)


def _as_slice(indices: Array) -> Array | slice:
    """A slice gives a view where an array of indices would give a copy."""
    if len(indices) and (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices
