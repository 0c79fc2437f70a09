"""One device's live rows, and the buffer that each ended step's rows are moved into."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.summary import Array, Summary
from ..kernels import dispatch, fallback, rows
from ..kernels.binning import Binning
from ..kernels.streams import StreamOrder, streams_of
from ..kernels.torch_private import unobserved
from ..kernels.whole import Call
from .batch import Batch, Part, RowLabel, parts_of
from .pages import Pages
from .shipment import Shipment
from .totals import ChannelTotals, TotalsLabel

_MAX_BATCH_STEPS = 256

_captured: set[Device] = set()  # these are never freed, because a CUDA graph writes to their rows


class Unscreened(NamedTuple):
    device: int
    labels: Sequence[RowLabel]
    steps: list[int]
    rows: Summary


class Device:
    """It serves the sites of one interval, so that a step moves only the rows that are due.

    Reading changes nothing here, so a signal's handler may read in the middle of a step.
    `channels` is how many channels to expect, or None if no totals are kept.
    """

    def __init__(
        self,
        device: torch.device,
        interval: int,
        binning: Binning,
        page_rows: int,
        buffer_bytes: int,
        channels: int | None,
    ) -> None:
        self.streams, self.interval = streams_of(device), interval
        self.order = StreamOrder(self.streams)
        self._binning, self._buffer_bytes = binning, buffer_bytes
        self._read = functools.partial(
            rows.read_rows, binning=binning, moments=rows.moment_dtype(device)
        )
        self._batch: Batch | None = None
        self._spare_buffers: deque[Tensor] = deque(maxlen=2)
        if device.type != "cpu":
            dispatch.kernels_of(device)  # these two prepare what a graph's capture could not
            fallback.prepare(device, binning)
        with self.order.in_turn(between_kernels=False):
            self._rows: Pages[RowLabel] = Pages(
                self.streams, lambda count: rows.new_rows((count,), binning, device), page_rows
            )
            self._rows.reserve(1)
            self.totals = None if channels is None else ChannelTotals(self.streams, channels)
            self.stamp = self.streams.zeros((), torch.int32)
            """It tells the kernels 1 + the step, or 0 for off: a graph's replay runs no Python."""
        self._stamped = 0

    @property
    def nbytes(self) -> int:
        buffers = [*self._spare_buffers, *([self._batch.buffer] if self._batch else [])]
        totals = self.totals.pages.nbytes if self.totals else 0
        return self._rows.nbytes + totals + sum(buffer.nbytes for buffer in buffers)

    def new_row(self, label: RowLabel) -> tuple[Tensor, dispatch.RowWriter]:
        """A row for the current stream alone, and what adds to it."""
        with self._growing():
            page, index = self._rows.take(label)
        with unobserved():
            row = page[index]
        switch = self.stamp if self.streams.can_capture else None
        return row, dispatch.RowWriter(row, self._binning, switch)

    def new_totals(self, label: TotalsLabel) -> Tensor:
        assert self.totals is not None
        with self._growing():
            return self.totals.take(label)

    def keep_forever(self) -> None:
        _captured.add(self)

    def clear_row(self, row: Tensor) -> None:
        with self.order.in_turn(between_kernels=True), unobserved():
            row.zero_()

    def stamping(self, step: int, on: bool) -> list[Call]:
        stamp = step + 1 if on else 0
        if not self.totals:  # only they need the step, and a stamp that stays costs nothing
            stamp = int(on and self.streams.can_capture)
        if stamp == self._stamped:
            return []
        return [(self.stamp.fill_, stamp), (setattr, self, "_stamped", stamp)]

    def ending_step(self, step: int) -> list[Call]:
        """The calls that move the live rows to the buffer. `needs_new_batch` must be false."""
        if self._batch is None:
            return []
        calls = [(self._batch.steps.append, step), *self._batch.moves[len(self._batch.steps)]]
        return calls + self.totals.ending_step() if self.totals else calls

    def clearing(self) -> list[Call]:
        """The calls that drop the open step and all channel totals."""
        calls: list[Call] = [(page.zero_,) for page in self._rows.used()]
        return calls + self.totals.clearing() if self.totals else calls

    @property
    def needs_new_batch(self) -> bool:
        if self._batch is None:
            return bool(self._rows.labels)
        return self._batch.is_full or len(self._batch.labels) < len(self._rows.labels)

    def begin_batch(self) -> None:
        """The last one must have been shipped."""
        labels = list(self._rows.labels)
        words = rows.row_words(self._binning)
        steps = min(max(self._buffer_bytes // (8 * words * len(labels)), 1), _MAX_BATCH_STEPS)
        # Buffers are used again, since touching fresh host memory costs more than the copy.
        buffer = self._spare_buffers.pop() if self._spare_buffers else None
        if buffer is None or buffer.shape != (steps, len(labels), words):
            buffer = self.streams.empty((steps, len(labels), words), torch.int64)
        pages = self._rows.used()
        with unobserved():
            self._batch = Batch(buffer, labels, [self._moving(slot, pages) for slot in buffer])

    def ship_ended_steps(self) -> Shipment[list[Part]] | None:
        """Those that have not been filed. A step that is shipped twice is still filed once."""
        batch = self._batch
        if batch is None or batch.filed == len(batch.steps):
            return None
        start, stop = batch.filed, len(batch.steps)
        with self.order.in_turn(between_kernels=False), unobserved():
            copy = self.streams.to_host(batch.buffer[start:stop])

        def read(arrays: list[Array]) -> list[Part]:
            first = batch.filed
            if first >= stop:
                return []
            words = arrays[0][first - start :]
            parts = parts_of(words, batch.labels, batch.steps[first:stop], self._read)
            batch.filed = stop
            if stop == batch.buffer.shape[0]:
                self._spare_buffers.append(batch.buffer)
            return parts

        return Shipment([copy], read)

    def ship_unscreened_steps(self) -> Shipment[Unscreened] | None:
        """For a glance, which leaves them in the buffer."""
        batch = self._batch
        if batch is None or batch.screened == len(batch.steps):
            return None
        start, stop = batch.screened, len(batch.steps)
        with self.order.in_turn(between_kernels=False), unobserved():
            copy = self.streams.to_host(batch.buffer[start:stop])
        batch.screened, steps = stop, batch.steps[start:stop]
        return Shipment(
            [copy], lambda words: Unscreened(id(self), batch.labels, steps, self._read(words[0]))
        )

    def ship_open_step(self, step: int) -> Shipment[list[Part]]:
        with self.order.in_turn(between_kernels=True):
            copies = [self.streams.to_host(page, snapshot=True) for page in self._rows.used()]
        labels = list(self._rows.labels)

        def read(pages: list[Array]) -> list[Part]:
            return (
                parts_of(np.concatenate(pages)[None], labels, [step], self._read) if pages else []
            )

        return Shipment(copies, read)

    def _moving(self, slot: Tensor, pages: list[Tensor]) -> list[Call]:
        calls: list[Call] = []
        start = 0
        for page in pages:
            if count := min(page.shape[0], slot.shape[0] - start):  # a thread may have added rows
                calls += self.streams.moving(slot[start : start + count], page[:count])
                start += count
        return calls

    @contextlib.contextmanager
    def _growing(self) -> Iterator[None]:
        """A new page is zeroed on the current stream, and other streams may get rows of it."""
        self.order.admit_current()
        if self.streams.is_capturing():
            yield
        else:
            with self.order.in_turn(between_kernels=True):
                yield
