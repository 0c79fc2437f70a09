"""Adds to a run the steps that a killed process left in its journal.

A rank's newest status file names its journal. So a journal is found wherever the run is read on
that machine, and is never applied to a run that another job has continued or replaced.
"""

from __future__ import annotations

import fcntl
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from ..data.batches import Batch, HistoryBuilder, RowBlock
from ..data.checkpoints import Position
from ..data.history import MODES
from ..notices import first_line, notify
from . import channel_files
from .catalog import Catalog
from .directory import RunDirectory
from .folder import Folder
from .journal import LOCK, PREFIX, StoredJournal
from .status import StatusFile, newest_by_rank

_LOCK_TIMEOUT = 30.0  # seconds to wait for another process that is recovering the same journal
_BATCH_BYTES = 32 << 20


def recover(run: Folder, names: Iterable[str], own_rank: int | None = None) -> bool:
    """Recover the journals of this machine's dead writers. Return whether the run may have grown.

    `names` are the run's files. The journal of `own_rank` is looked for even if its writer seemed
    to be on another machine, as it does from a new container. For a reader, errors become warnings.
    A writer gets the errors of the store, because it must not continue the run without those steps.
    """
    has_grown = False
    for status in newest_by_rank(names).values():
        is_lost_here = status.is_local and status.effective_status == "lost"
        if is_lost_here or (status.rank, status.status) == (own_rank, "running"):
            try:
                path = status.journal(run)
                if path and path.name.startswith(PREFIX):
                    has_grown |= _recover(run, status, path)
            except FileNotFoundError:  # another process may have just recovered it
                has_grown = True
            except (OSError, ValueError, LookupError) as error:
                is_temporary = isinstance(error, OSError) and not isinstance(error, PermissionError)
                if is_temporary and status.rank == own_rank:
                    raise
                notify(
                    f"the last steps of rank {status.rank} of {run} are in a journal, which could "
                    f"not be added to the run: {first_line(error)}"
                )
    return has_grown


def _recover(run: Folder, status: StatusFile, path: Path) -> bool:
    """Add one journal's steps to the run. Return whether the run may have grown."""
    with (path / LOCK).open("rb") as lock:
        if not _acquire(lock, _LOCK_TIMEOUT if status.writer_has_died else 0):
            return False
        try:
            journal = StoredJournal.at(path)
        except FileNotFoundError:  # it had no step yet, or another process has just recovered it
            return True
        stored = journal.description
        if (stored["machine"], stored["process"]) != (status.machine, status.process):
            return False
        writer = RunDirectory(run, status.rank, stored["world_size"], claim=None)
        writer.own_files()
        builder = journal.builder()
        for number, record in enumerate(_joined(journal.records())):
            if isinstance(record, Position):
                writer.rewind(record)
            else:
                _add_missing(record, number, builder, writer, run, status.rank)
        writer.close()
        status.replace(run, status.status)  # the new status file does not name the journal
        if stored["run"] == str(run.resolved()):  # else this is a copy, and the original needs it
            shutil.rmtree(path)
    return True


def _acquire(lock: IO[bytes], timeout: float) -> bool:
    """Lock a file, waiting up to `timeout` seconds. Return whether that succeeded."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        else:
            return True


def _add_missing(
    batch: Batch, number: int, builder: HistoryBuilder, writer: RunDirectory, run: Folder, rank: int
) -> None:
    """Write the steps and channel totals of a batch that the run does not have yet."""
    catalog = Catalog(run)
    for history in builder.read(batch, number)[0]:
        is_new = history.steps >= catalog.listing.stop(rank, history.mode)
        if is_new.any():
            writer.write(history.take(is_new))
    for mode in MODES if any(one.legend.content == "channels" for one in batch.blocks) else ():
        stop = _end_of_channel_totals(catalog, rank, mode)
        blocks = [
            RowBlock(legend, steps[first:], words[first:])
            for legend, steps, words in batch.blocks
            if (first := int(np.searchsorted(steps, stop))) < len(steps)
        ]
        for increment in batch._replace(blocks=blocks).increments(number):
            if increment.mode == mode:
                writer.add_channels(increment)


def _end_of_channel_totals(catalog: Catalog, rank: int, mode: str) -> int:
    """Return one more than the last step that the stored channel totals include."""
    files = [file for file in channel_files.files_in(catalog.folder) if file[:2] == (rank, mode)]
    found = (catalog.attempt(file.name, channel_files.read) for file in files)
    return max((one[1].stop for one in found if one and one[1]), default=0)


def _joined(records: Iterable[Batch | Position]) -> Iterator[Batch | Position]:
    """Join consecutive batches, which mostly hold one step, until they are worth a file."""
    waiting: list[Batch] = []
    size = 0
    for record in records:
        if waiting and (isinstance(record, Position) or size > _BATCH_BYTES):
            yield _concatenated(waiting)
            waiting, size = [], 0
        if isinstance(record, Position):
            yield record
        else:
            # The first batch from a device repeats the earlier steps that were still queued.
            while waiting and waiting[-1].steps[0] >= record.steps[0]:
                waiting.pop()
            waiting.append(record)
            size += sum(block.words.nbytes for block in record.blocks)
    if waiting:
        yield _concatenated(waiting)


def _concatenated(batches: list[Batch]) -> Batch:
    """Combine batches into one, stacking the blocks that have the same layout."""
    combined = Batch([], [], [], [one for batch in batches for one in batch.packings])
    by_layout: dict[object, list[RowBlock]] = {}
    for batch in batches:
        before = len(combined.steps)
        combined.numbers.extend((before + at, name, value) for at, name, value in batch.numbers)
        combined.steps.extend(batch.steps)
        for block in batch.blocks:
            by_layout.setdefault((block.legend, block.words.shape[1]), []).append(block)
    for blocks in by_layout.values():
        steps = [step for block in blocks for step in block.steps]
        combined.blocks.append(
            RowBlock(blocks[0].legend, steps, np.concatenate([b.words for b in blocks]))
        )
    return combined
