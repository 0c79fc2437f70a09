"""The statistics that a run recorded: a summary for each site at each step, as NumPy arrays."""

from __future__ import annotations

import dataclasses
import html
import importlib
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from ..caching import cached_property
from ..pickles import restore
from ..tables import Rows, how_many, html_table, text_table
from ..urls import Address
from . import places
from .channels import Channels
from .kinds import AUTO_INTERVAL, MODULE_KINDS
from .sites import UNREAD_GRADIENTS, Names, Site, chosen_sites, shown, suggestion
from .structure import UNKNOWN, Structure
from .summary import COLUMNS, COUNTS, HIGHER_MOMENTS, PLACE, Array, Summary, blank, cells_of
from .table import Table, as_slice

if TYPE_CHECKING:
    import pandas

MODES = ("train", "eval")
_PRINTED_SITES = 40

Steps = range | slice | tuple[int | None, int | None] | None


class Drift(NamedTuple):
    """The difference between ranks' copies of a weight that may be replicated.

    A gap is the largest difference in mean, standard deviation, minimum or maximum, as a fraction
    of the weight's RMS. `step`, `rank` and `first_gap` describe the first difference that was seen.
    """

    step: int
    rank: int
    first_gap: float
    largest_gap: float
    was_equal: bool
    """Whether the ranks agreed at an earlier step."""


class OddRank(NamedTuple):
    """A range of steps in which one rank's RMS at a site was `factor` times the other ranks'."""

    step: int
    last_step: int
    name: str
    kind: str
    factor: float
    records: int
    """The number of consecutive records in which the rank was an outlier."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class History(Mapping[tuple[str, str], Summary]):
    """The recorded statistics of a model: a mapping from `(name, kind)` to a `Summary`.

    Get a history from `Monitor.history()` or `layerscope.load()`. Each key is a *site*: the name of
    a module or parameter, and a kind of tensor such as "activation". Sites are in execution order.

    Each summary has one *entry* for each element of `steps`. An entry is a single step, or a
    *window* of several merged steps. Where a site did not run or was not recorded, its count is 0
    and its moments are NaN.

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

    sites: tuple[Site, ...]
    """The sites that have records, in execution order."""
    table: Table
    """All summaries, with shape (entries, sites). The constructor also accepts a Summary."""
    steps: Array
    """The step of each entry. For a window of merged steps, this is the window's first step."""
    last_steps: Array
    """The last step of each entry."""
    skipped: Array
    """For each entry, whether a GradScaler skipped the optimizer in any of its steps."""
    mode: str
    """The model's mode during these records: "train" or "eval"."""
    watched: tuple[Site, ...] = ()
    """The sites that had hooks, whether or not they fired."""
    module_types: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The class name of each watched module."""
    channels: Mapping[Any, Channels] = dataclasses.field(default_factory=dict)
    """Per-channel totals of activations and inputs over the whole run, by site.

    This is empty unless `channels` was passed to `watch`.
    """
    replica_groups: Mapping[Site, int] = dataclasses.field(default_factory=dict)
    """A group number for each site that other ranks may hold a copy of.

    All ranks that may hold the same copy have the same number.
    """
    last_eval_backward: int = -1
    """The last step of this run that had gradients in eval mode, or -1."""
    scalar_sums: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    """An (entries, 2) array of sums and counts for each scalar. `scalars` gives the means."""
    structure: Structure = UNKNOWN
    """The model's repeated blocks, data flow and parameters."""
    about: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Metadata of the run, as JSON values. The user's own metadata is under "notes"."""
    drift: Mapping[str, Drift] = dataclasses.field(default_factory=dict)
    """The weights that may be replicated but differed between the merged ranks, by name."""
    tokens_per_expert: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    """Token counts of shape (entries, experts) for each router. Needs the kind `routing`."""
    odd_ranks: Mapping[int, OddRank] = dataclasses.field(default_factory=dict)
    """The ranks whose RMS was an outlier. Needs at least four merged ranks."""
    unread: tuple[str, ...] = ()
    """The files of a loaded run that were damaged or missing. Their records are absent."""
    source: ClassVar[Any] = None
    """A handle to the run that this history was loaded from. Subsets and copies have None."""

    def __post_init__(self) -> None:
        check_mode(self.mode)
        shape = len(self.steps), len(self.sites)
        if not len(self.last_steps) == len(self.skipped) == len(self.steps):
            raise ValueError(
                "steps, last_steps and skipped must have the same length, got "
                f"{len(self.steps)}, {len(self.last_steps)} and {len(self.skipped)}"
            )
        if not isinstance(self.table, Table):
            object.__setattr__(self, "table", Table.of(self.table))
        if self.table.shape != shape:
            raise ValueError(
                f"expected a table of shape {shape} (entries, sites), got {self.table.shape}"
            )

    @property
    def silent(self) -> list[Site]:
        """The watched sites that never fired."""
        return [site for site in self.watched if site not in self.columns]

    @cached_property
    def scalars(self) -> dict[str, Array]:
        """The loss, learning rates and other scalars, as arrays aligned with `steps`.

        A value is NaN where the scalar was not recorded. For a window, it is the mean.
        """
        with np.errstate(invalid="ignore"):
            return {name: sums[:, 0] / sums[:, 1] for name, sums in self._all_sums.items()}

    def has_scalar(self, name: str) -> Array:
        """Return a mask of the entries in which a scalar was recorded.

        `scalars` holds NaN both for a missing value and for a value that really was NaN. Use this
        mask to tell the two cases apart.

        Args:
            name: A key of `scalars`, such as "loss".

        Returns:
            A boolean array aligned with `steps`.

        Raises:
            KeyError: If the history has no scalar with this name.
        """
        return self._all_sums[name][:, 1] > 0

    @cached_property
    def _all_sums(self) -> Mapping[str, Array]:
        """The stored scalars plus `grad_norm`, which can be computed only after ranks merge."""
        is_part = np.array([site.kind == "weight_gradient" for site in self], bool)
        if "grad_norm" in self.scalar_sums or not is_part.any():
            return self.scalar_sums
        parts = self.take(sites=is_part)
        table, known = parts.table, self.structure.parameters
        count = table.count
        sizes = np.array(
            [math.prod(known[name].shape) if name in known else 0 for name, _ in parts]
        )
        is_window = (self.steps < self.last_steps)[:, None]
        in_one_step = np.where(is_window & (sizes > 0), np.minimum(count, sizes), count)
        norms = np.where(table.infs, np.inf, np.where(count, table.rms, 0) * np.sqrt(in_one_step))
        norm = np.where(table.nans.any(axis=1), np.nan, np.hypot.reduce(norms, axis=1))
        is_whole = count.any(axis=1) & self._has_all_gradients(parts, sizes)
        return {**self.scalar_sums, "grad_norm": np.c_[np.where(is_whole, norm, 0), is_whole]}

    def _has_all_gradients(self, parts: History, sizes: Array) -> Array:
        """Return which entries hold every element of every weight gradient exactly once a step.

        `sizes` has the number of elements of each site's parameter, or 0 where that is unknown.
        """
        watched = {site.name for site in (*self.watched, *parts) if site.kind == "weight_gradient"}
        trained = {name: one for name, one in self.structure.parameters.items() if one.has_gradient}
        untied = {name for name, one in trained.items() if not one.is_tied}
        is_complex = any("complex" in one.dtype for one in trained.values())
        if not untied <= watched or is_complex or not self.structure.has_all_stages:
            return np.zeros(len(self.steps), bool)
        count, every = parts.table.count, self.about.get("watch", {}).get("every", 1)
        intervals = every.values() if isinstance(every, Mapping) else [every]
        cycle = AUTO_INTERVAL if every == "auto" else math.lcm(*intervals)
        due_steps = self.last_steps // cycle - (self.steps - 1) // cycle
        # Outside those steps, only some sites or some ranks may have recorded.
        has_each = (count > 0).all(axis=1) & (untied <= {name for name, _ in parts})
        is_whole = has_each | ((due_steps > 0) & (not self.structure.is_sharded))
        if self.about.get("ranks", 1) > 1:  # a rank's shard may be missing
            times = np.where(self.steps < self.last_steps, due_steps, 1)[:, None]
            is_whole &= ((count == times * sizes) | (count == 0) | (sizes == 0)).all(axis=1)
        if UNREAD_GRADIENTS in self.scalar_sums:
            is_whole &= self.scalar_sums[UNREAD_GRADIENTS][:, 1] == 0
        return is_whole

    def select(self, name: Names = "*", kind: Names | None = None, steps: Steps = None) -> History:
        """Return a history with only the given names, kinds and steps.

        Args:
            name: A module or parameter name, a glob pattern, or several of these.
            kind: A kind such as "gradient", or several kinds. None selects all kinds.
            steps: A range, a slice or a `(start, stop)` pair of step numbers. A window is selected
                by its first step. None selects all steps.

        Returns:
            A new history, which may share memory with this history. It has no sites if nothing
            matches.

        Raises:
            ValueError: If a kind is unknown, or `steps` has the wrong type or a negative bound.

        >>> history = getfixture("history")
        >>> list(history.select("[01]", "gradient"))
        [Site(name='1', kind='gradient'), Site(name='0', kind='gradient')]
        """
        wanted = set(chosen_sites((*self.sites, *self.silent), name, kind))
        whole = dataclasses.replace(self, scalar_sums=self._all_sums)
        part = whole.take(in_steps(self.steps, steps), np.array([s in wanted for s in self], bool))
        channels = {site: totals for site, totals in self.channels.items() if site in wanted}
        has_eval_backward = in_steps(np.array([self.last_eval_backward]), steps)[0]
        return dataclasses.replace(
            part,
            watched=tuple(s for s in self.watched if s in wanted),
            channels=channels,
            last_eval_backward=self.last_eval_backward if has_eval_backward else -1,
        )

    def save(self, path: Address) -> None:
        """Write this history as a run that `layerscope.load` can open.

        This is the supported way to store a history.

        Args:
            path: The directory or URL to write to.

        Raises:
            FileExistsError: If the path already holds a run.
            ValueError: If the history has no steps.

        >>> import layerscope
        >>> history, path = getfixture("history"), getfixture("tmp_path") / "kept"
        >>> history.save(path)
        >>> layerscope.load(path) == history
        True
        """
        # The storage package imports this module, so import it late to avoid a cycle.
        importlib.import_module("..storage.saving", __package__).save(self, path)

    def to_pandas(self) -> pandas.DataFrame:
        """Convert this history to a pandas DataFrame.

        Returns:
            A table with one row for each site and each entry in which that site has values. The
            columns are the same as in a run's files, which docs/formats.md describes.

        Raises:
            ImportError: If pandas is not installed.

        >>> getfixture("history").to_pandas().groupby("kind")["count"].sum().to_dict()
        {'activation': 1728, 'gradient': 1728}
        """
        import pandas

        columns = self.long_columns()
        return pandas.DataFrame({k: list(v) if v.ndim > 1 else v for k, v in columns.items()})

    def coarsen(self, window: int) -> History:
        """Merge consecutive steps into windows.

        The first window covers steps 0 to window - 1, the next covers steps window to 2 * window -
        1, and so on. Entries that are already windows are never split.

        Args:
            window: The number of steps in each window.

        Returns:
            A history with one entry for each window that has records.

        Raises:
            ValueError: If `window` is not a positive integer.

        >>> getfixture("history").coarsen(4).steps
        array([0, 4])
        """
        whole = dataclasses.replace(self, scalar_sums=self._all_sums)
        return whole.regrouped(*entries([self], whole_number("window", window)))

    def regrouped(self, steps: Array, last_steps: Array) -> History:
        """Merge this history's entries into the given wider entries.

        Args:
            steps: The first step of each new entry, in ascending order.
            last_steps: The last step of each new entry. Each old entry must fit inside a new entry.

        Returns:
            The merged history. New entries that cover no old entry are dropped.
        """
        if not len(self.steps):
            return self
        wider = np.searchsorted(steps, self.steps, "right") - 1
        rows, starts, groups = np.unique(wider, return_index=True, return_inverse=True)
        with np.errstate(invalid="ignore", over="ignore"):
            sums = {name: np.add.reduceat(one, starts) for name, one in self.scalar_sums.items()}
        return dataclasses.replace(
            self,
            scalar_sums=sums,
            tokens_per_expert={
                name: np.add.reduceat(one, starts) for name, one in self.tokens_per_expert.items()
            },
            table=self.table.regrouped(groups, len(rows)),
            steps=steps[rows],
            last_steps=last_steps[rows],
            skipped=np.logical_or.reduceat(self.skipped, starts),
        )

    def __eq__(self, other: object) -> bool:
        """Return whether both histories have the same mode, steps, sites and summaries."""
        if isinstance(other, History) and not (
            self.mode == other.mode
            and np.array_equal(self.steps, other.steps)
            and np.array_equal(self.last_steps, other.last_steps)
            and np.array_equal(self.skipped, other.skipped)
        ):
            return False
        return Mapping.__eq__(self, other)

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields to pickle, without caches or `source`, which may hold credentials."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    __setstate__ = restore

    def __getitem__(self, site: tuple[str, str]) -> Summary:
        if site not in self.columns:
            raise KeyError(self._why_missing(site))
        summary = self.table[:, self.columns[site]]
        summary.steps = self.steps
        return summary

    def __contains__(self, site: object) -> bool:
        return site in self.columns

    def __iter__(self) -> Iterator[Site]:
        return iter(self.sites)

    def __len__(self) -> int:
        return len(self.sites)

    def __repr__(self) -> str:
        return f"{self.heading()}\n{text_table(*self._totals())}" if self else self.heading()

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self.heading())}</p>{html_table(*self._totals())}"

    def heading(self) -> str:
        """Return a one-line description with the number of sites, the steps and the mode."""
        span = describe_step_range(self) if len(self.steps) else "no steps"
        silent = f", {len(self.silent)} more with no records" if self.silent else ""
        sites = how_many(len(self), "site")
        text = f"History of {sites}{silent}; {span}; {self.mode} mode{self._padding()}"
        return f"{text}; files that could not be read: {len(self.unread)}" if self.unread else text

    def _padding(self) -> str:
        """Return the heading's note on whether padding was excluded from the statistics."""
        if not (padding := self.about.get("padding")):
            return ""
        if not padding["sources"]:
            return "; padding counted, since no mask clearly matched the tensors"
        whole = [
            name
            for name in padding["counted_whole"]
            if any((name, kind) in self for kind in MODULE_KINDS)
        ]
        more = f" and {len(whole) - 1} more" if len(whole) > 1 else ""
        return "; padding left out" + (f", except in {shown(whole[0])}{more}" if whole else "")

    def _totals(self) -> tuple[Sequence[str], Rows]:
        """Return the header and rows of a printable table of the first sites' totals."""
        totals = self.take(sites=np.arange(len(self)) < _PRINTED_SITES).table.total()
        rows = [
            (shown(name), kind, *cells_of(totals[i]))
            for i, (name, kind) in enumerate(self.sites[:_PRINTED_SITES])
        ]
        if len(rows) < len(self):
            rows.append((f"and {len(self) - len(rows)} more", *[""] * (len(COLUMNS) + 1)))
        return ("name", "kind", *COLUMNS), rows

    @cached_property
    def columns(self) -> dict[tuple[str, str], int]:
        """Each site's position in `sites` and in `table`."""
        return {site: column for column, site in enumerate(self.sites)}

    @cached_property
    def nbytes(self) -> int:
        """The memory used by the summaries, scalars and token counts, in bytes."""
        others = *self.scalar_sums.values(), *self.tokens_per_expert.values()
        return self.table.nbytes + sum(values.nbytes for values in others)

    def take(self, entries: Array | None = None, sites: Array | None = None) -> History:
        """Return the entries and sites that two boolean masks select.

        Args:
            entries: A mask aligned with `steps`. None keeps all entries.
            sites: A mask aligned with `sites`. None keeps all sites.

        Returns:
            A new history. It shares this history's memory where the selection is consecutive.
        """
        rows = np.arange(len(self.steps)) if entries is None else np.flatnonzero(entries)
        columns = np.arange(len(self)) if sites is None else np.flatnonzero(sites)
        some = as_slice(rows)
        tokens = {
            router: counts[some]
            for router, counts in self.tokens_per_expert.items()
            if sites is None or sites[self.columns[router, "routing"]]
        }
        return dataclasses.replace(
            self,
            sites=self.sites if sites is None else tuple(itertools.compress(self.sites, sites)),
            table=self.table.take(rows, columns),
            steps=self.steps[some],
            last_steps=self.last_steps[some],
            skipped=self.skipped[some],
            scalar_sums={name: sums[some] for name, sums in self.scalar_sums.items()},
            tokens_per_expert=tokens,
        )

    def pruned(self) -> History:
        """Return this history without the entries and sites that have no values."""
        filled: Any = self.table.count > 0
        rows = [filled.any(axis=1), *(sums[:, 1] > 0 for sums in self.scalar_sums.values())]
        return self.take(np.any(rows, axis=0), filled.any(axis=0))

    def long_columns(self) -> dict[str, Array]:
        """Return the records in long format, with one row for each site and entry with values.

        Rows are grouped by site, since a site's rows resemble each other and so compress well.

        Returns:
            An array for each column name.
        """
        rows, sites, cells = self.table.filled_cells()
        return {
            "step": self.steps[rows],
            "last_step": self.last_steps[rows],
            "mode": np.full(len(rows), self.mode, object),
            "name": np.array([site.name for site in self], object)[sites],
            "kind": np.array([site.kind for site in self], object)[sites],
            "skipped": self.skipped[rows],
            **{name: getattr(cells, name) for name in ("count", "mean", "std", "min", "max")},
            **{name: cells.fields[name] for name in ("deviation", *COUNTS) if name != "finite"},
            **{
                name: np.where(cells.fields["kurtosis"], cells.fields[name], np.nan)
                for name in HIGHER_MOMENTS
            },
            **places.as_columns(cells.fields[PLACE]),
        }

    def _why_missing(self, site: Any) -> str:
        """Return the message of the KeyError for a key that is not in this history."""
        if not (isinstance(site, tuple) and len(site) == 2):
            return f"expected a (name, kind) pair, as in history[{site!r}, 'activation']"
        name, kind = site
        if site in self.watched:
            return f"{kind} of {name!r} is watched, but its hook never fired in {self.mode} mode"
        if kinds := [other.kind for other in self if other.name == name]:
            return f"no {kind!r} was recorded for {name!r}, only {', '.join(kinds)}"
        return f"no site is named {name!r}; {suggestion(str(name), (site.name for site in self))}"


def as_range(wanted: Steps) -> range:
    """Convert a selection of steps to a range. An open end becomes `sys.maxsize`."""
    if wanted is None or (isinstance(wanted, tuple) and len(wanted) == 2):
        wanted = slice(*wanted or (None,))
    is_span = isinstance(wanted, range | slice)
    if not is_span or min(wanted.start or 0, wanted.stop or 0, wanted.step or 0) < 0:
        raise ValueError(
            "steps must be a range, a slice or (start, stop), with no negative bound or stride; "
            f"got {wanted!r}"
        )
    stop = sys.maxsize if wanted.stop is None else min(wanted.stop, sys.maxsize)
    return range(math.ceil(wanted.start or 0), math.ceil(stop), wanted.step or 1)


def in_steps(steps: Array, wanted: Steps) -> Array:
    """Return a mask of the steps that are in the `wanted` selection."""
    if wanted is None:
        return np.ones(len(steps), bool)
    span = as_range(wanted)
    return (steps >= span.start) & (steps < span.stop) & ((steps - span.start) % span.step == 0)


def entries(parts: Sequence[History], window: int, cuts: Sequence[int] = ()) -> tuple[Array, Array]:
    """Return the first and last steps of the entries that merging these histories would give.

    Entries that overlap a common window are merged. A window also ends before each step in `cuts`,
    which must be in ascending order.
    """
    steps = np.concatenate([part.steps for part in parts])
    last_steps = np.concatenate([part.last_steps for part in parts])
    if not len(steps):
        return steps, last_steps

    def window_of(step: Array) -> Array:
        return step // window + np.searchsorted(cuts, step, "right")

    order = np.argsort(steps, kind="stable")
    steps, reach = steps[order], np.maximum.accumulate(last_steps[order])
    is_new = np.r_[True, window_of(steps[1:]) > window_of(reach[:-1])]
    return steps[is_new], reach[np.r_[is_new[1:], True]]


def last_eval_backward(parts: Iterable[History]) -> int:
    """Return the last step in which any of the histories has a gradient in eval mode, or -1."""
    last = -1
    for part in parts:
        if part.mode == "eval":
            gradients = part.take(sites=np.array([site.kind == "gradient" for site in part], bool))
            for rows, _, cells in gradients.table.sheets:
                is_outline = cells.shape == (0, 0)  # no counts, so assume all steps have values
                filled = rows if is_outline else rows[cells.count.any(axis=1)]
                last = int(part.last_steps[filled].max(initial=last))
    return last


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Validate that the argument called `name` is an integer >= `least`, and return it."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def mode_name(training: bool) -> str:
    return "train" if training else "eval"


def check_mode(mode: str | None) -> None:
    if mode is not None and mode not in MODES:
        raise ValueError(f"mode must be 'train', 'eval' or None, got {mode!r}")


def empty_history(
    bins: int, bins_range: tuple[float, float], mode: str, sites: tuple[Site, ...] = ()
) -> History:
    steps = np.zeros(0, np.int64)
    table = Table((0, len(sites)), [], blank((), bins, bins_range))
    return History(sites, table, steps, steps, np.zeros(0, bool), mode)


def history_of_calls(site: Site, calls: Summary, mode: str) -> History:
    """Build a history for a tool that records each call separately. Call n becomes step n."""
    steps = np.arange(len(calls.count))
    return History(
        (site,), Table.of(calls[:, None]), steps, steps, np.zeros(len(steps), bool), mode
    )


def lost_steps(history: History) -> list[range]:
    """Return the ranges of steps that a job ran but never wrote, because it was killed.

    This happens when the job is killed after a checkpoint. It shows as a gap just before a resume
    that is longer than the usual distance between records.
    """
    distances = history.steps[1:] - history.last_steps[:-1]
    entries = np.unique(np.searchsorted(history.steps, history.about.get("resumed_at", ())))
    return [
        range(history.last_steps[at - 1] + 1, history.steps[at])
        for at in entries[(entries > 0) & (entries < len(history.steps))]
        if distances[at - 1] > np.median(distances)
    ]


def lost_steps_note(*histories: History) -> str:
    """Return a note on the histories' lost steps, to append to a text like "steps 0 to 99"."""
    return without(gap for history in histories for gap in lost_steps(history))


def without(gaps: Iterable[range]) -> str:
    """Format ranges of steps as " (no records of 3 to 7)", or as "" if there are none."""
    ends = sorted({(gap[0], gap[-1]) for gap in gaps})
    listed = ", ".join(str(a) if a == b else f"{a} to {b}" for a, b in ends)
    return f" (no records of {listed})" if ends else ""


def describe_step_range(history: History) -> str:
    """Describe the steps that a history covers, including a note on any lost steps."""
    return f"steps {history.steps[0]} to {history.last_steps[-1]}{lost_steps_note(history)}"
