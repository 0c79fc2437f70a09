"""The rows of a few ended steps: filled on the device, and read as histories on the host."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..data.history import History
from ..data.sites import Site
from ..data.summary import Array, Summary, note_rank, zeroed_counts
from ..data.table import Table
from ..hooks.listener import Source
from ..kernels import rows
from ..kernels.whole import Call

# This is no real site. Its row holds a non-zero value in each step that a GradScaler skipped.
SKIPPED = Site("", "skipped")

SCALAR = "scalar"
"""The kind of a row that holds one number for each step. It becomes no site either."""

ReadRows = Callable[[Array], Summary]


class RowLabel(NamedTuple):
    """Whose statistics a row holds."""

    source: Source
    rank: int | None
    """It is None unless the job has several ranks."""
    replica_group: int | None


class Part(NamedTuple):
    """A history on its way to the sinks."""

    history: History
    may_be_made_up: frozenset[Site] = frozenset()


class Batch:
    """The training appends to `steps`, and the pipeline's thread alone advances `filed`."""

    def __init__(self, buffer: Tensor, labels: Sequence[RowLabel], moves: list[list[Call]]) -> None:
        self.buffer = buffer
        """Its axes are steps, rows and words."""
        self.labels = tuple(labels)
        self.moves = moves
        """For each step, what moves the live rows here. Made together, they cost far less."""
        self.steps: list[int] = []
        self.filed = 0
        """How many of the steps have reached the sinks."""
        self.screened = 0

    @property
    def is_full(self) -> bool:
        return len(self.steps) == self.buffer.shape[0]


def parts_of(
    words: Array, labels: Sequence[RowLabel], steps: Sequence[int], read: ReadRows
) -> list[Part]:
    """Copies of the rows and steps that hold values. A site with several rows is in several."""
    filled = rows.holds_values(words)
    skipped = np.zeros(len(words), bool)
    scalars: dict[str, Array] = defaultdict(lambda: np.zeros((len(words), 2)))
    seen: Counter[tuple[Site, str]] = Counter()
    groups: dict[tuple[str, int], list[int]] = defaultdict(list)
    for column in np.flatnonzero(filled.any(axis=0)).tolist():
        source = labels[column].source
        if source.site == SKIPPED:
            skipped |= read(words[:, column]).max > 0
        elif source.site.kind == SCALAR:
            own_steps = filled[:, column]
            scalars[source.site.name][own_steps] = _as_sums(read(words[own_steps, column]))
        else:
            groups[source.mode, seen[source.site, source.mode]].append(column)
            seen[source.site, source.mode] += 1

    parts = []
    for (mode, _), columns in groups.items():
        entries = np.flatnonzero(filled[:, columns].any(axis=1))
        copy = zeroed_counts((len(entries), len(columns), words.shape[2]))
        places = entries[:, None] * words.shape[1] + columns
        table = read(np.take(words.reshape(-1, words.shape[2]), places, 0, copy, "clip"))
        own = {labels[column].source.site: labels[column] for column in columns}
        # Masked logits were made -Inf, since leaving them out on the device would take a wait.
        table.fields["neg_infs"][:, [site.kind == "attention" for site in own]] = 0
        if (rank := labels[columns[-1]].rank) is not None:
            note_rank(table, rank)
        at = np.array(steps, np.int64)[entries]
        shared = {
            s: label.replica_group for s, label in own.items() if label.replica_group is not None
        }
        history = History(
            tuple(own), Table.of(table), at, at, skipped[entries], mode, replica_groups=shared
        )
        doubtful = frozenset(site for site, label in own.items() if label.source.may_be_made_up)
        parts.append(Part(history, doubtful))
    if scalars:
        at, nothing = np.array(steps, np.int64), Table.of(read(words[:, :0].copy()))
        history = History((), nothing, at, at, skipped, "train", scalar_sums=dict(scalars))
        parts.append(Part(history.pruned()))
    return parts


def _as_sums(values: Summary) -> Array:
    """A scalar's row has one value, or the same one twice after an interrupt."""
    infinite = np.where(values.pos_infs, np.inf, -np.inf)
    return np.c_[np.where(values.infs, infinite, values.max), np.ones(values.shape)]
