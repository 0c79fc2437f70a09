"""The raw rows of finished steps, their labels, and their conversion to histories.

Both a live session and the recovery of a crashed session's journal use this module, so it must not
import torch.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..caching import cached_property
from . import places
from .channels import NO_CHANNELS, Increment
from .documents import note_documents
from .history import MODES, History, empty_history
from .kinds import KIND
from .merging import merge, side_by_side
from .regions import Region
from .row_format import RowFormat
from .sites import Site, execution_order, is_rate
from .structure import UNKNOWN
from .summary import PLACE, Array, blank, note_rank, zeroed_counts
from .table import Table

Content = Literal["summaries", "channels", "tokens"]

SKIPPED = None
"""The key of a scalar that is non-zero in the steps that a GradScaler skipped."""


class Watched(NamedTuple):
    """The sites that have hooks, and the classes of their modules."""

    sites: tuple[Site, ...]
    types: Mapping[str, str]
    """The class name of each chosen module and parameter."""


class Source(NamedTuple):
    """A site, with what its tap knows about the tensors that it records."""

    site: Site
    mode: str
    interval: int
    is_shard: bool = False
    """Whether the tensors are local shards of a DTensor that a compiled graph unwrapped."""
    region: Region | None = None
    """The tensors' location in the whole parameter, if a framework reported it."""


@dataclasses.dataclass(eq=False)
class Label:
    """The description of a site's consecutive rows in a buffer.

    A summary takes one row. Channel totals and token counts take one row per channel or expert.
    """

    source: Source
    rank: int | None
    """This process's rank, or None if the job has only one rank."""
    group: int | None
    """A number shared by all ranks that may hold the same values."""
    is_split: bool = False
    """Whether the ranks of that group may each hold different channels."""
    is_dropped: bool = False
    """Whether the site's width changed, which shows that the dimension does not hold channels."""
    rows: range = range(0)


@dataclasses.dataclass(eq=False)
class Legend:
    """The labels of all rows in one sheet. Labels are added but never removed."""

    content: Content
    format: RowFormat
    labels: list[Label] = dataclasses.field(default_factory=list)
    changes: int = 0
    """The number of times that a label was added or changed."""
    plans: dict[bytes, list[_Plan]] = dataclasses.field(default_factory=dict)
    """A cache of the plans that turn rows into histories, keyed by the non-empty rows."""


class RowBlock(NamedTuple):
    """The raw rows of one sheet over several steps."""

    legend: Legend
    steps: list[int]
    words: Array
    """The raw data, with shape (steps, rows, int64 words)."""


class Batch(NamedTuple):
    """Finished steps that were copied to the host, in ascending order."""

    steps: list[int]
    blocks: list[RowBlock]
    numbers: list[tuple[int, Any, float]]
    """Each scalar's position in `steps`, its name and its value."""
    packings: Sequence[tuple[int, str, list[Any]]] = ()
    """Document boundaries: a step, a mode, and a `Packing` for each pass (None if unpacked)."""

    def scalars(self) -> dict[Any, Array]:
        """Return a (steps, 2) array for each scalar: its value, and 1 where it was recorded."""
        found: dict[Any, Array] = defaultdict(lambda: np.zeros((len(self.steps), 2)))
        for entry, name, value in self.numbers:
            found[name][entry] = value, 1
        return dict(found)

    def parts(self, bins: int, bins_range: tuple[float, float]) -> Iterator[History]:
        """Copy the non-empty rows and steps into partial histories.

        If a site has several rows, each row goes into a different history.
        """
        for block in self._blocks_of("summaries"):
            yield from _parts_of(block, bins, bins_range)

    def increments(self, stretch: int) -> Iterator[Increment]:
        """Yield this batch's contributions to the channel totals."""
        for block in self._blocks_of("channels"):
            yield from _increments_of(block, stretch)

    def tokens(self, history: History) -> dict[str, Array]:
        """Return token counts of shape (entries, experts) for each router in the history."""
        found: dict[str, Array] = {}
        for legend, steps, words in self._blocks_of("tokens"):
            _, entries, slots = np.intersect1d(history.steps, steps, return_indices=True)
            for label in list(legend.labels):
                site, mode = label.source[:2]
                if mode == history.mode and site in history:
                    counts = words[slots, label.rows.start : label.rows.stop, 0]
                    earlier = found.get(site.name, np.zeros((len(history.steps), 0), np.int64))
                    more = max(counts.shape[1] - earlier.shape[1], 0)
                    found[site.name] = np.pad(earlier, ((0, 0), (0, more)))
                    found[site.name][entries, : counts.shape[1]] += counts
        return found

    def _blocks_of(self, content: Content) -> list[RowBlock]:
        return [block for block in self.blocks if block.legend.content == content]


class _Plan(NamedTuple):
    """The rows of a sheet that form one partial history, and how to interpret them."""

    mode: str
    columns: Array
    sites: tuple[Site, ...]
    rank: int | None
    groups: dict[Site, int]
    masked: Array
    regions: dict[int, Region]


def _plans(labels: list[Label]) -> list[_Plan]:
    """Group labels by mode into plans, so that no plan has the same site twice."""
    seen: Counter[tuple[Site, str]] = Counter()
    layers: dict[tuple[str, int], dict[Site, Label]] = defaultdict(dict)
    for label in labels:
        site, mode = label.source[:2]
        layers[mode, seen[site, mode]][site] = label
        seen[site, mode] += 1
    return [
        _Plan(
            mode,
            np.array([label.rows.start for label in own.values()]),
            tuple(own),
            next(reversed(own.values())).rank,
            {site: label.group for site, label in own.items() if label.group is not None},
            np.flatnonzero([KIND[site.kind].hides_with_minus_inf for site in own]),
            {at: one.source.region for at, one in enumerate(own.values()) if one.source.region},
        )
        for (mode, _), own in layers.items()
    ]


def _parts_of(block: RowBlock, bins: int, bins_range: tuple[float, float]) -> Iterator[History]:
    legend, steps, words = block.legend, np.array(block.steps, np.int64), block.words
    filled = legend.format.holds_values(words[:, : len(legend.labels)])
    used = np.flatnonzero(filled.any(axis=0))
    if (plans := legend.plans.get(used.tobytes())) is None:  # most batches have the same sites
        plans = _plans([legend.labels[column] for column in used.tolist()])
        legend.plans = {used.tobytes(): plans}
    for plan in plans:
        entries = np.flatnonzero(filled[:, plan.columns].any(axis=1))
        copy = zeroed_counts((len(entries), len(plan.columns), words.shape[2]))
        cells = entries[:, None] * words.shape[1] + plan.columns
        np.take(words.reshape(-1, words.shape[2]), cells, 0, copy, "clip")
        table = legend.format.summaries(copy, bins, bins_range)
        # Masked values were set to -Inf, since removing them would need a device synchronization.
        table.fields["neg_infs"][:, plan.masked] = 0
        for column, region in plan.regions.items():
            region.relocate(table.fields[PLACE][:, column])
        if plan.rank is not None:
            note_rank(table, plan.rank)
        at, skipped = steps[entries], np.zeros(len(entries), bool)
        places.stamp(table.fields[PLACE], at, plan.rank or 0)
        yield History(
            plan.sites, Table.of(table), at, at, skipped, plan.mode, replica_groups=plan.groups
        )


def _increments_of(block: RowBlock, stretch: int) -> list[Increment]:
    legend, steps, words = block
    whole = legend.format.totals(words, steps)
    found: dict[str, dict[Site, Any]] = defaultdict(dict)
    for label in list(legend.labels):
        own = whole.part(label.rows, label.group, label.is_split)
        if label.is_dropped or own.count.any():
            found[label.source.mode][label.source.site] = NO_CHANNELS if label.is_dropped else own
    span = range(steps[0], steps[-1] + 1)
    return [Increment(mode, stretch, span, totals) for mode, totals in found.items()]


class HistoryBuilder:
    """A converter from batches to histories, which orders sites and attaches run metadata."""

    def __init__(self, bins: int, bins_range: tuple[float, float], watched: Watched) -> None:
        self.bins, self.bins_range, self.watched = bins, bins_range, watched
        self.about: Mapping[str, Any] = {}
        self.structure = UNKNOWN
        self.order: dict[tuple[Site, str], None] = {}
        """Each site with its mode, in the order in which they first ran."""
        self._order_cache: dict[object, tuple[Site, ...]] = {}

    def read(self, batch: Batch, stretch: int) -> tuple[list[History], list[Increment]]:
        """Return a history for each mode that has records, and the batch's channel totals."""
        parts = list(batch.parts(self.bins, self.bins_range))
        by_mode = {mode: [part for part in parts if part.mode == mode] for mode in MODES}
        steps, scalars = np.array(batch.steps, np.int64), batch.scalars()
        skipped = steps[scalars.pop(SKIPPED)[:, 0] > 0] if SKIPPED in scalars else steps[:0]
        train, evaluation = (_recorded_steps(steps, by_mode[mode]) for mode in MODES)
        # Scalars go to the train history, unless their step has only eval records. Learning rates
        # are recorded automatically, so a learning rate alone does not create an entry.
        given = [sums[:, 1] > 0 for name, sums in scalars.items() if not is_rate(name)]
        only_eval = evaluation & ~train
        entries = {"train": np.any([train, *given], axis=0) & ~only_eval, "eval": only_eval}
        histories = []
        for mode, own in by_mode.items():
            if scalars and entries[mode].any():
                own = [*own, self._scalar_history(mode, steps, scalars, entries[mode])]
            if own:
                history = side_by_side(own, self._sites_of(own, mode))
                if len(skipped):
                    history.skipped[:] = np.isin(history.steps, skipped)
                history = self._with_metadata(history, tokens_per_expert=batch.tokens(history))
                for step, its_mode, packings in batch.packings:
                    if its_mode == mode:
                        note_documents(history, step, packings)
                histories.append(history)
        return histories, list(batch.increments(stretch))

    def merged(self, parts: list[History], mode: str) -> History:
        """Merge partial histories into one history, with its sites in execution order.

        No single device's history knows the full order, so an empty history goes first to set it.
        """
        order = empty_history(self.bins, self.bins_range, mode, self._sites_of(parts, mode))
        return self._with_metadata(merge([order, *parts]))

    def _scalar_history(
        self, mode: str, steps: Any, scalars: dict[str, Any], chosen: Any
    ) -> History:
        """Build a history that has no sites, only the scalars of the chosen steps."""
        steps, sums = steps[chosen], {name: values[chosen] for name, values in scalars.items()}
        table = Table((len(steps), 0), [], self._empty_summary)
        return History((), table, steps, steps, np.zeros(len(steps), bool), mode, scalar_sums=sums)

    @cached_property
    def _empty_summary(self) -> Any:
        return blank((), self.bins, self.bins_range)

    def _sites_of(self, parts: list[History], mode: str) -> tuple[Site, ...]:
        """Return the sites in execution order. Cached, since most batches have the same sites."""
        key = mode, *dict.fromkeys(part.sites for part in parts)
        if (sites := self._order_cache.get(key)) is None:
            present = {site for part in parts for site in part}
            met = [site for site, at in list(self.order) if at == mode and site in present]
            sites = tuple(execution_order([met, *(part.sites for part in parts)]))
            self._order_cache = dict(list(self._order_cache.items())[-7:]) | {key: sites}
        return sites

    def _with_metadata(self, history: History, **more: Any) -> History:
        """Return the history with the watched sites and the run's metadata attached."""
        types = self.watched.types
        if history.module_types:  # keep the types of modules that have since been removed
            types = {**history.module_types, **types}
        return dataclasses.replace(
            history,
            watched=self.watched.sites,
            module_types=types,
            about=self.about,
            structure=self.structure,
            **more,
        )


def _recorded_steps(steps: Array, parts: list[History]) -> Array:
    """Return a mask of the ascending `steps` that have an entry in any of the histories."""
    found = np.zeros(len(steps), bool)
    for part in parts:
        found[np.searchsorted(steps, part.steps)] = True
    return found
