"""What a run recorded: a summary for each site at each step, as plain NumPy data."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .channels import Channels
from .sites import Names, Site, chosen_sites, shown, suggestion
from .summary import COLUMNS, COUNTS, Array, Summary, blank, cells_of
from .tables import Rows, html_table, text_table

if TYPE_CHECKING:
    import pandas

MODES = ("train", "eval")
_PRINTED_SITES = 40

Steps = range | slice | tuple[int | None, int | None] | None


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
    channels: Mapping[Any, Channels] = dataclasses.field(default_factory=dict)
    """With `watch(channels=True)`, each activation's totals by channel, over the whole run."""
    _replica_groups: Mapping[Site, int] = dataclasses.field(
        default_factory=dict
    )  # see ReplicaFilter
    _last_eval_backward: int = -1  # the last step of this run with gradients in eval mode

    @property
    def silent(self) -> list[Site]:
        """The watched sites that never fired."""
        return [site for site in self._watched if site not in self._columns]

    def select(self, name: Names = "*", kind: Names | None = None, steps: Steps = None) -> History:
        """A part of this history, by names or globs, by kinds, and by a range of steps.

        >>> history = getfixture("history")
        >>> list(history.select("[01]", "gradient"))
        [Site(name='1', kind='gradient'), Site(name='0', kind='gradient')]
        """
        wanted = set(chosen_sites((*self._sites, *self.silent), name, kind))
        part = self._take(in_steps(self.steps, steps), np.array([s in wanted for s in self], bool))
        channels = {site: totals for site, totals in self.channels.items() if site in wanted}
        return dataclasses.replace(
            part,
            _watched=tuple(s for s in self._watched if s in wanted),
            channels=channels,
            _last_eval_backward=self._last_eval_backward if steps is None else -1,
        )

    def to_pandas(self) -> pandas.DataFrame:
        """A row for each site and step in which it ran, with the columns of a run's files.

        >>> getfixture("history").to_pandas().groupby("kind")["count"].sum().to_dict()
        {'activation': 1728, 'gradient': 1728}
        """
        import pandas

        columns = self._long_columns()
        return pandas.DataFrame({k: list(v) if v.ndim > 1 else v for k, v in columns.items()})

    def coarsen(self, window: int) -> History:
        """Merges steps 0 to window - 1, then window to 2 * window - 1, and so on.

        >>> getfixture("history").coarsen(4).steps
        array([0, 4])
        """
        from .merging import merge

        return dataclasses.replace(
            merge([self], whole_number("window", window)), channels=self.channels
        )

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
        return self._described(_PRINTED_SITES)

    def _repr_html_(self) -> str:
        return f"<p>{self._heading()}</p>{html_table(*self._totals(_PRINTED_SITES))}"

    def _described(self, most: int | None) -> str:
        return f"{self._heading()}\n{text_table(*self._totals(most))}" if self else self._heading()

    def _heading(self) -> str:
        span = f"steps {self.steps[0]} to {self.last_steps[-1]}" if len(self.steps) else "no steps"
        silent = f", {len(self.silent)} more silent" * bool(self.silent)
        return f"History of {len(self)} sites{silent}; {span}; {self.mode} mode"

    def _totals(self, most: int | None) -> tuple[Sequence[str], Rows]:
        totals = self._table[:, :most].total()
        rows = [
            (shown(name), kind, *cells_of(totals[i]))
            for i, (name, kind) in enumerate(self._sites[:most])
        ]
        more = [(f"and {len(self) - len(rows)} more", *[""] * (len(COLUMNS) + 1))]
        return ("name", "kind", *COLUMNS), rows + more * (len(rows) < len(self))

    @cached_property
    def _columns(self) -> dict[tuple[str, str], int]:
        return {site: column for column, site in enumerate(self._sites)}

    @property
    def _nbytes(self) -> int:
        return sum(values.nbytes for values in self._table._fields.values())

    def _take(self, entries: Array, sites: Array) -> History:
        """By two masks. It shares this history's memory where the choice is consecutive."""
        rows = as_slice(np.flatnonzero(entries))
        return dataclasses.replace(
            self,
            _sites=tuple(itertools.compress(self._sites, sites)),
            _table=self._table[rows][:, as_slice(np.flatnonzero(sites))],
            steps=self.steps[rows],
            last_steps=self.last_steps[rows],
            skipped=self.skipped[rows],
        )

    def _pruned(self) -> History:
        """Without the steps and sites that hold nothing."""
        filled: Any = self._table.count > 0
        return self._take(filled.any(axis=1), filled.any(axis=0))

    def _long_columns(self) -> dict[str, Array]:
        """Site by site, since a site's rows resemble each other and so compress well."""
        sites, rows = np.nonzero(self._table.count.T)
        cells = self._table[rows, sites]
        return {
            "step": self.steps[rows],
            "last_step": self.last_steps[rows],
            "mode": np.full(len(rows), self.mode, object),
            "name": np.array([site.name for site in self], object)[sites],
            "kind": np.array([site.kind for site in self], object)[sites],
            "skipped": self.skipped[rows],
            **{name: getattr(cells, name) for name in ("count", "mean", "std", "min", "max")},
            **{name: cells._fields[name] for name in ("deviation", *COUNTS) if name != "finite"},
        }

    def _why_missing(self, site: Any) -> str:
        if not (isinstance(site, tuple) and len(site) == 2):
            return f"expected a (name, kind) pair, as in history[{site!r}, 'activation']"
        name, kind = site
        if site in self._watched:
            return f"{kind} of {name!r} is watched but never fired in {self.mode} mode"
        if kinds := [other.kind for other in self if other.name == name]:
            return f"no {kind!r} was recorded for {name!r}, only {', '.join(kinds)}"
        return f"no site is named {name!r}; {suggestion(str(name), (site.name for site in self))}"


def in_steps(steps: Array, wanted: Steps) -> Array:
    if wanted is None:
        return np.ones(len(steps), bool)
    if isinstance(wanted, tuple) and len(wanted) == 2:
        wanted = slice(*wanted)
    if not isinstance(wanted, range | slice) or min(wanted.start or 0, wanted.stop or 0) < 0:
        raise ValueError(
            f"steps must be a range, a slice or (start, stop), from 0 up; got {wanted!r}"
        )
    start, stop = wanted.start or 0, np.inf if wanted.stop is None else wanted.stop
    return (steps >= start) & (steps < stop) & ((steps - start) % (wanted.step or 1) == 0)


def last_eval_backward(parts: Iterable[History]) -> int:
    found = (p for p in parts if p.mode == "eval" and any(s.kind == "gradient" for s in p))
    return max((int(part.last_steps[-1]) for part in found if len(part.steps)), default=-1)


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


def as_slice(indices: Array) -> Array | slice:
    """A slice gives a view where an array of indices would give a copy."""
    if len(indices) and (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices
