"""Rules that compare a block with the other blocks, and a rank with the other ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ....data.odd_ranks import MIN_OUTLIER_RECORDS
from ....data.summary import Array
from ..detectors import (
    lasting_since,
    median,
    median_size,
)
from ..records import Case, Sites
from ..rule import Rule
from ..wording import (
    Phrases,
    listed,
    number,
    percent,
)

_MIN_BLOCKS = 4
_ALIKE = 4  # the other blocks must agree with each other to within this factor
# The threshold is multiplied by this for the activations of the first and the last block, which
# differ more from the other blocks even in healthy models.
_AT_AN_END = 4
_ODD_RANK = 4  # a rank whose RMS differs by at least this factor is a warning, and otherwise a note
# Weights count as replicas if the ranks' statistics first differed by less than this fraction of
# the RMS. The min and max of different shards differ by far more.
_ALMOST_EQUAL = 0.02


@dataclass(kw_only=True)
class OddBlock(Rule):
    """A weight or activation that is far larger or smaller in one block than in all other blocks.

    The rule compares median absolute values, so that a few outliers have no effect.
    """

    code, shape = "odd_block", "drift"

    peers: tuple[str, ...]
    """The names of the same tensor in the other blocks."""
    size: float
    """The median absolute value at `size_step`. `usual` is the median of that over the peers."""
    usual: float
    size_step: int
    began_sound: bool
    """Whether the block has records from before it differed."""

    @classmethod
    def find(cls, case: Case) -> Iterator[Rule]:
        for seen in (case.of("weight"), case.of("activation")):
            found = sorted(_odd_columns(case, seen), key=lambda one: one[0])
            for column, peers in found[:1]:
                own = median_size(seen.table[:, column])
                usual = median(np.array([median_size(seen.table[:, peer]) for peer in peers]))
                known = np.isfinite(apart := abs(np.log(own / usual)))
                is_odd = apart > np.log(case.limits.peer_factor) / 2
                if (entry := lasting_since(is_odd[:, None], known[:, None], 1)[0]) >= 0:
                    last = np.flatnonzero(known)[-1]
                    yield cls(
                        **seen.locate(column, entry, (one[0] for one in found)),
                        peers=tuple(seen.names[peer] for peer in peers),
                        size=own[last],
                        usual=usual[last],
                        size_step=seen.steps[last],
                        began_sound=bool(known[:entry].any()),
                    )

    def headline(self, say: Phrases) -> str:
        how = "larger" if self.size > self.usual else "smaller"
        return f"{say.tensor} is far {how} than in other blocks {say.since}"

    def evidence(self, say: Phrases) -> Iterator[str]:
        yield (
            f"at step {self.size_step:,} its median magnitude is about {number(self.size, 2)}, "
            f"against about {number(self.usual, 2)} in the {len(self.peers):,} other blocks "
            "(both estimated from histograms)"
        )

    def advice(self, say: Phrases) -> str:
        if self.began_sound:
            return f"check what changed this block's weights by step {self.steps[1]:,}"
        return "check how this block was initialized or loaded"


@dataclass(kw_only=True)
class OutlyingRank(Rule):
    """A rank on which a site's RMS differs from that on the other ranks."""

    code = "odd_rank"

    factor: float
    """The RMS on this rank, divided by the RMS on the other ranks."""
    other_ranks: tuple[int, ...]

    @classmethod
    def find(cls, case: Case) -> Iterator[Rule]:
        found = sorted(
            (one, rank)
            for rank, one in case.history.odd_ranks.items()
            if one.records >= MIN_OUTLIER_RECORDS
            and one.name in case.of(one.kind).columns
            and one.step <= case.end
        )
        for one, rank in found[:1]:
            seen, others = case.of(one.kind), tuple(other for _, other in found[1:])
            location = seen.locate(seen.columns[one.name], seen.entry_of(one.step))
            fault = cls(**location, rank=rank, factor=one.factor, other_ranks=others)
            yield fault.as_note_if(max(one.factor, 1 / one.factor) < _ODD_RANK)

    def headline(self, say: Phrases) -> str:
        return f"rank {self.rank} differs from the other ranks, starting at step {self.step:,}"

    def evidence(self, say: Phrases) -> Iterator[str]:
        yield (
            f"on that rank, {say.tensor} has {number(self.factor, 2)}x the RMS that it has on the "
            "others"
        )
        if self.other_ranks:
            yield f"other ranks that differ: {listed([*map(str, self.other_ranks)])}"

    def advice(self, say: Phrases) -> str:
        return "check that rank's data and its device"


@dataclass(kw_only=True)
class ReplicaDrift(Rule):
    """Copies of a replicated weight that differ between ranks.

    Shards differ by design. So a weight counts only if the run is data parallel, or if the copies
    were equal or nearly equal at first.
    """

    code, default_severity = "replica_drift", "error"

    gap: float
    """The largest difference in mean, std, min or max, as a fraction of the weight's RMS."""
    is_everywhere: bool

    @classmethod
    def find(cls, case: Case) -> Iterator[Rule]:
        seen = case.of("weight")
        drift = {name: one for name, one in case.history.drift.items() if name in seen.columns}
        gaps = np.array([one.first_gap for name, one in drift.items() if case.is_matrix(name)])
        are_replicas = case.about.get("data_parallel") or median(gaps) < _ALMOST_EQUAL
        apart = sorted(
            (one.step, seen.columns[name])
            for name, one in drift.items()
            if (one.was_equal or are_replicas) and one.step <= case.end
        )
        for step, column in apart[:1]:
            yield cls(
                **seen.locate(column, seen.entry_of(step), (other for _, other in apart)),
                rank=drift[seen.names[column]].rank,
                gap=drift[seen.names[column]].largest_gap,
                is_everywhere=len(apart) == len(seen.names),
            )

    def headline(self, say: Phrases) -> str:
        return f"the ranks' copies of {say.name} differ, starting at step {self.step:,}"

    def evidence(self, say: Phrases) -> Iterator[str]:
        yield (
            f"its statistics on rank {self.rank} differ from another rank's by up to "
            f"{percent(self.gap)} of its RMS"
        )
        if self.is_everywhere:
            yield "all other weights differ too"

    def advice(self, say: Phrases) -> str:
        if self.is_everywhere:
            return (
                "check that you call the DDP wrapper and not its .module, that no_sync() ends "
                "before each step, and that all ranks start with the same weights"
            )
        return "check that its gradient is all-reduced, and that no rank clips or changes it alone"


def _odd_columns(case: Case, seen: Sites) -> Iterator[tuple[int, Array]]:
    """Yield the column of each site that stands out over the whole run, and its peers' columns."""
    sizes = median_size(seen.total)
    for names in case.structure.roles(seen.names).values():
        columns = np.array([seen.columns[name] for name in names])
        if len(names) < _MIN_BLOCKS or np.isnan(own := sizes[columns]).any():
            continue
        differ_by_design = np.ptp(seen.count[:, columns].max(axis=0))
        if differ_by_design or (seen.kind == "weight" and not case.is_matrix(names[0])):
            continue
        others = np.delete(own, at := int(abs(np.log(own / np.median(own))).argmax()))
        factor = max(own[at] / others.max(), others.min() / own[at])
        factor /= _AT_AN_END if seen.kind == "activation" and at in (0, len(names) - 1) else 1
        if factor >= case.limits.peer_factor and others.max() <= _ALIKE * others.min():
            yield columns[at], np.delete(columns, at)
