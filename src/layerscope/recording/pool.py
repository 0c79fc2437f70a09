"""One device's live rows, and the buffer of ended steps that they are copied into."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import deque
from collections.abc import Iterator

import torch

from ..kernels import dispatch, fallback, rows
from ..kernels.binning import Binning
from ..kernels.gate import Unreadable
from ..kernels.streams import streams_of
from ..kernels.torch_private import unobserved
from .batch import Batch, Owner

_MAX_BATCH_STEPS = 256

_captured: set[Pool] = set()  # never freed, because a CUDA graph writes to their rows


@dataclasses.dataclass
class _Page:
    rows: torch.Tensor
    used: int = 0


class Pool:
    """Rows never move, since a CUDA graph replays their addresses. The pool grows by pages."""

    def __init__(
        self, device: torch.device, binning: Binning, page_rows: int, buffer_bytes: int
    ) -> None:
        self.device = device
        self.companions: list[torch.Tensor] = []
        """Other memory that a captured graph writes to, which must live as long as the rows."""
        self.streams = streams_of(device)
        self._binning = binning
        self._page_rows = page_rows
        self._buffer_bytes = buffer_bytes
        self._pages: list[_Page] = []
        self._owners: list[Owner] = []
        self._batch: Batch | None = None
        self._spare: deque[torch.Tensor] = deque(maxlen=2)
        self._streams: set[torch.Stream] = set()
        self._settled: torch.Event | None = None  # after the last write that was not a kernel's
        self._stamp = 0
        self.enabled = self.streams.zeros((), torch.int32)
        if device.type != "cpu":
            dispatch.kernels_of(device)  # these two prepare what a graph's capture could not
            fallback.prepare(device, binning)
        self._add_page()

    @property
    def nbytes(self) -> int:
        buffers = [*self._spare, *([self._batch.buffer] if self._batch else [])]
        return sum(x.nbytes for x in (*(p.rows for p in self._pages), *buffers, *self.companions))

    def new_writer(self, owner: Owner) -> dispatch.RowWriter:
        """A new row, for the current stream alone."""
        capturing = self.streams.is_capturing()
        if stream := self.streams.current():
            self._streams.add(stream)
            if not capturing:
                self._wait_until_settled()
        if self._pages[-1].used == self._page_rows:
            if capturing:  # zeroing a page would be replayed with the graph
                raise Unreadable("no row is free, and none can be made while a graph is captured")
            self._add_page()
        page = self._pages[-1]
        with unobserved():
            row = page.rows[page.used]
        enabled = self.enabled if self.streams.can_capture else None
        writer = dispatch.RowWriter(row, self._binning, enabled)
        page.used += 1
        self._owners.append(owner)
        return writer

    def keep_forever(self) -> None:
        _captured.add(self)

    def enable(self, stamp: int) -> None:
        """Tells the kernels 1 + the step, or 0 to do nothing: a graph's replay runs no Python."""
        if stamp != self._stamp:
            self._stamp = stamp
            with self.between_kernels():
                self.enabled.fill_(stamp)

    def end_step(self, step: int) -> list[Batch]:
        """Copies the live rows to the buffer and resets them. Returns the buffers that are done."""
        if not self._owners:
            return []
        done = self.take() if self._batch and len(self._batch.owners) < len(self._owners) else []
        if self._batch is None:
            step_bytes = 8 * self._pages[0].rows.shape[1] * len(self._owners)
            self._batch = self._new_batch(
                min(max(self._buffer_bytes // step_bytes, 1), _MAX_BATCH_STEPS)
            )
        slot = self._batch.add_step(step)
        with contextlib.nullcontext() if self.device.type == "cpu" else self.between_kernels():
            for index, page in enumerate(self._pages):
                rows.move_rows(
                    self._batch.buffer, slot, index * self._page_rows, page.rows, page.used
                )
        return done + self.take() if self._batch.is_full else done

    def take(self) -> list[Batch]:
        """The ended steps, on their way to the host."""
        batch, self._batch = self._batch, None
        if batch is None:
            return []
        self._wait_until_settled()
        return [batch.send()]

    def peek(self, step: int) -> list[Batch]:
        """A copy of the open step, on its way to the host."""
        if not self._owners:
            return []
        with self.between_kernels():
            live = torch.cat([page.rows[: page.used] for page in self._pages])[None]
        batch = Batch(live, tuple(self._owners), self._binning, lambda buffer: None)
        batch.add_step(step)
        return [batch.send()]

    @contextlib.contextmanager
    def between_kernels(self) -> Iterator[None]:
        """Orders the work inside after all streams' kernels so far, and before their next ones.

        Streams wait for each other on the device; the host does not wait.
        """
        current = self.streams.current()
        others = [stream for stream in self._streams if stream != current]
        if current:
            self._wait_until_settled()
            for stream in others:
                current.wait_stream(stream)
        with unobserved():
            yield
        if current:
            self._settled = current.record_event()
            for stream in others:
                stream.wait_event(self._settled)

    def _wait_until_settled(self) -> None:
        if self._settled is not None and (stream := self.streams.current()):
            stream.wait_event(self._settled)

    def _add_page(self) -> None:
        self._pages.append(_Page(rows.new_rows((self._page_rows,), self._binning, self.device)))
        if stream := self.streams.current():
            self._settled = stream.record_event()

    def _new_batch(self, steps: int) -> Batch:
        """Buffers are used again, since touching fresh host memory costs more than the copy."""
        shape = (steps, len(self._owners), self._pages[0].rows.shape[1])
        buffer = self._spare.pop() if self._spare else None
        if buffer is None or buffer.shape != shape:
            with unobserved():
                buffer = self._pages[0].rows.new_empty(shape)
        return Batch(buffer, tuple(self._owners), self._binning, self._spare.append)
