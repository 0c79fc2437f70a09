"""A journal of one rank's ended steps on the local disk, which outlives a process that is killed.

Encoding a run's files is too slow to do at each step, so steps wait in memory for some seconds.
Meanwhile their raw rows are appended here, which costs one system call and no sync. A segment of
the journal is deleted once the run has its steps. docs/formats.md describes the files.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import struct
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.batches import Batch, HistoryBuilder, Label, Legend, RowBlock, Source, Watched
from ..data.checkpoints import Position
from ..data.regions import Region
from ..data.row_format import RowFormat
from ..data.sites import Site
from ..data.structure import UNKNOWN, Structure
from ..files import write_atomically
from ..notices import first_line, notify
from .folder import Folder
from .status import machine

VERSION = 1
PREFIX, LOCK = "layerscope-journal-", "lock"

_DESCRIPTION = "description.json"
_SIZES = struct.Struct("<QQ")  # the sizes in bytes of a record's JSON header and of its rows
_SEGMENT_BYTES = 4 << 20
_MAX_BYTES = 512 << 20  # reached only while the run cannot be written


@dataclasses.dataclass(eq=False)
class _Segment:
    """One file of a journal."""

    path: Path
    size: int = 0
    last_step: int = -1


class Journal:
    """A writer for a journal. After an error it warns once and stops, and training continues.

    Only one thread at a time may add steps, while other threads may release and delete segments.
    There is no lock, because a signal handler may interrupt `add` and then wait for those threads.
    """

    def __init__(self, run: Folder, rank: int, world_size: int, builder: HistoryBuilder) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX)).absolute()
        self._lock_file = (self.path / LOCK).open("wb")
        fcntl.flock(self._lock_file, fcntl.LOCK_EX)
        self._identity = {"run": str(run), "rank": rank, "world_size": world_size}
        self._identity |= {"machine": machine(), "process": os.getpid()}
        self._builder = builder
        self._legends: dict[Legend, int] = {}
        self._described_state: tuple[object, ...] = ()
        self._segments: set[_Segment] = set()  # all segments on the disk
        self._ended: deque[_Segment] = deque()  # ended segments that are not yet released
        self._open: tuple[_Segment, Any] | None = None
        self._count, self._is_stopped = 0, False

    def add(self, batch: Batch) -> None:
        """Append the raw rows and the scalars of some ended steps."""
        blocks, rows = [], []
        for legend, steps, words in batch.blocks:
            used = words[:, : legend.labels[-1].rows.stop if legend.labels else 0]
            blocks.append((self._legends.setdefault(legend, len(self._legends)), steps, used.shape))
            rows.append(np.ascontiguousarray(used))
        header: dict[str, Any] = {"steps": batch.steps, "scalars": batch.numbers, "blocks": blocks}
        header["packings"] = batch.packings
        self._append(header, rows, batch.steps[-1])

    def rewind(self, position: Position) -> Callable[[], None]:
        """Note a rollback. Return a function to call once the run has been rolled back too."""
        self._append({"rewind": position}, [], -1)
        self._end_segment()
        done, self._ended = list(self._ended), deque()
        return lambda: self._delete(done)

    def release(self, step: int) -> Callable[[], None] | None:
        """Return a function that deletes the ended segments with no step after `step`.

        Call that function once the run has stored those steps. Return None if there is no such
        segment.
        """
        done = []
        while self._ended and self._ended[0].last_step <= step:
            done.append(self._ended.popleft())
        return (lambda: self._delete(done)) if done else None

    def close(self, keeps_files: bool) -> None:
        """Stop writing, and delete the journal unless `keeps_files` is True."""
        self._is_stopped = True
        self._end_segment()
        if not keeps_files:
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock_file.close()

    def _append(self, header: dict[str, Any], rows: list[Any], step: int) -> None:
        stored = sum(segment.size for segment in list(self._segments))
        if self._is_stopped or (rows and stored > _MAX_BYTES):
            return
        text, size = json.dumps(header).encode(), sum(one.nbytes for one in rows)
        total = _SIZES.size + len(text) + size
        try:
            self._describe()
            segment, file = self._open or self._begin_segment()
            segment.size, segment.last_step = segment.size + total, max(segment.last_step, step)
            if os.writev(file.fileno(), [_SIZES.pack(len(text), size), text, *rows]) < total:
                raise OSError("the disk is full")
        except OSError as error:
            self.close(keeps_files=False)
            return warn_of_no_journal(error)
        if segment.size > _SEGMENT_BYTES:
            self._end_segment()

    def _begin_segment(self) -> tuple[_Segment, Any]:
        self._count += 1
        segment = _Segment(self.path / f"{self._count:09d}.rows")
        self._segments.add(segment)
        self._open = segment, segment.path.open("ab", buffering=0)
        return self._open

    def _end_segment(self) -> None:
        if opened := self._open:
            self._open = None
            self._ended.append(opened[0])
            opened[1].close()

    def _delete(self, segments: list[_Segment]) -> None:
        for segment in segments:
            with contextlib.suppress(OSError):
                segment.path.unlink()
            self._segments.discard(segment)

    def _describe(self) -> None:
        """Write the description that is needed to decode the rows, if it has changed."""
        builder = self._builder
        changes = len(builder.order), *(legend.changes for legend in self._legends)
        state = builder.about, builder.structure, builder.watched, changes
        if state != self._described_state:
            text = json.dumps(self._identity | _description(builder, list(self._legends)))
            write_atomically(self.path / _DESCRIPTION, lambda f: f.write_text(text), durable=False)
        self._described_state = state  # set even if equal, since identical objects compare faster


def warn_of_no_journal(error: OSError) -> None:
    """Warn that no journal can be written, and say what may be lost."""
    notify(
        f"cannot keep a journal in the temporary directory ({first_line(error)}). If this process "
        "is killed, the run will lack up to its last 30 seconds. Set TMPDIR to a disk with room"
    )


def _description(builder: HistoryBuilder, legends: list[Legend]) -> dict[str, Any]:
    """Return the JSON data from which `StoredJournal` rebuilds the builder and the legends."""

    def label_to_json(one: Label) -> list[Any]:
        rows = one.rows.start, one.rows.stop
        return [one.source, one.rank, one.group, one.is_split, one.is_dropped, rows]

    return {
        "version": VERSION,
        "bins": builder.bins,
        "bins_range": builder.bins_range,
        "watched": builder.watched.sites,
        "module_types": dict(builder.watched.types),
        "order": list(builder.order),
        "about": builder.about,
        "structure": None if builder.structure is UNKNOWN else builder.structure.to_json(),
        "sheets": [
            [one.content, one.format, list(map(label_to_json, one.labels))] for one in legends
        ],
    }


class StoredJournal(NamedTuple):
    """A journal that is being read."""

    path: Path
    description: dict[str, Any]

    @classmethod
    def at(cls, path: Path) -> StoredJournal:
        """Open the journal in a directory. Raise ValueError if its format is too new."""
        description = json.loads((path / _DESCRIPTION).read_text())
        if description["version"] > VERSION:
            raise ValueError(
                f"the journal has version {description['version']}, but this layerscope reads up "
                f"to {VERSION}; upgrade layerscope"
            )
        return cls(path, description)

    def builder(self) -> HistoryBuilder:
        """Recreate the builder that turns this journal's rows into histories."""
        stored = self.description
        watched = Watched(tuple(map(Site._make, stored["watched"])), stored["module_types"])
        builder = HistoryBuilder(stored["bins"], tuple(stored["bins_range"]), watched)
        builder.about = stored["about"]
        builder.order = {(Site(*site), mode): None for site, mode in stored["order"]}
        if stored["structure"]:
            builder.structure = Structure.from_json(stored["structure"])
        return builder

    def records(self) -> Iterator[Batch | Position]:
        """Yield the steps and the rollbacks in order. A record that was cut off is left out."""
        legends = [
            Legend(content, RowFormat(*row_format), list(map(_label_from_json, labels)))
            for content, row_format, labels in self.description["sheets"]
        ]
        for segment in sorted(self.path.glob("*.rows")):
            for header, words in _records_in(segment.read_bytes()):
                if "rewind" in header:
                    yield Position(*header["rewind"])
                    continue
                blocks = []
                for number, steps, shape in header["blocks"]:
                    own, words = np.split(words, [np.prod(shape)])
                    blocks.append(RowBlock(legends[number], steps, own.reshape(shape)))
                yield Batch(header["steps"], blocks, header["scalars"], header["packings"])


def _label_from_json(stored: list[Any]) -> Label:
    (site, mode, interval, is_shard, region), rank, group, is_split, is_dropped, rows = stored
    source = Source(Site(*site), mode, interval, is_shard, region and Region.from_json(region))
    return Label(source, rank, group, is_split, is_dropped, range(*rows))


def _records_in(content: bytes) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield the header and the rows of each complete record in a segment."""
    start = 0
    while start + _SIZES.size <= len(content):
        header_size, rows_size = _SIZES.unpack_from(content, start)
        rows = start + _SIZES.size + header_size
        if (start := rows + rows_size) <= len(content):
            header = json.loads(content[rows - header_size : rows])
            yield header, np.frombuffer(content[rows:start], np.int64)
