"""A row for every call, kept on the device until someone reads: what the drop-ins record into."""

from __future__ import annotations

import threading
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from ..kernels import dispatch, rows
from ..kernels.binning import Binning
from ..kernels.gate import Unreadable, readable_parts
from ..kernels.streams import streams_of
from ..kernels.torch_private import unobserved
from ..summary import Summary, blank, concatenate

Label = TypeVar("Label")

_PAGE_ROWS = 1024


class _Lane:
    """The calls on one stream of one device."""

    def __init__(self, device: torch.device, binning: Binning) -> None:
        self._device, self._binning = device, binning
        self._stream = streams_of(device).current()
        self._pages = [rows.new_rows((_PAGE_ROWS,), binning, device)]
        self._first = self._next = 0  # within the first and the last page
        self.numbers: list[int] = []
        with unobserved():
            self._writer = dispatch.RowWriter(self._pages[0][0], binning)

    def add(self, parts: list[torch.Tensor], number: int) -> None:
        if self._next == _PAGE_ROWS:
            self._pages.append(rows.new_rows((_PAGE_ROWS,), self._binning, self._device))
            self._next = 0
        self._writer.move_to(self._pages[-1], self._next)
        self._next += 1
        self.numbers.append(number)
        for part in parts:
            self._writer.add(part)

    def take(self) -> Summary:
        """One copy to the host, however many calls there were."""
        if current := streams_of(self._device).current():
            current.wait_stream(self._stream)
        with unobserved():
            used = [*self._pages[:-1], self._pages[-1][: self._next]]
            words = torch.cat([used[0][self._first :], *used[1:]]).cpu().numpy()
        self._pages, self._first, self.numbers = self._pages[-1:], self._next, []
        return rows.read_rows(words, self._binning, rows.moment_dtype(self._device))


class CallLog(Generic[Label]):
    def __init__(self, binning: Binning) -> None:
        self.binning = binning
        self.labels: list[Label] = []
        """Of the calls that have not been taken yet."""
        self._lanes: dict[tuple[torch.device, object], _Lane] = {}
        self._lock = threading.Lock()

    def add(self, x: torch.Tensor, label: Label) -> None:
        """Raises Unreadable, having added nothing, for a tensor that cannot be read."""
        parts = readable_parts(x)
        device = parts[0].device
        if streams_of(device).is_capturing():
            raise Unreadable("a CUDA graph cannot give each replay a row; use layerscope.watch")
        key = device, streams_of(device).handle()
        with self._lock:
            if key not in self._lanes:
                self._lanes[key] = _Lane(device, self.binning)
            self.labels.append(label)
            self._lanes[key].add(parts, len(self.labels) - 1)

    def take(self) -> tuple[list[Label], Summary]:
        """Waits for the device, and returns the calls since the last time, in order."""
        with self._lock:
            lanes = [lane for lane in self._lanes.values() if lane.numbers]
            if not lanes:
                return [], blank((0,), self.binning.bins, self.binning.range)
            order = np.argsort(np.concatenate([lane.numbers for lane in lanes]))
            summaries = concatenate([lane.take() for lane in lanes])[order]
            labels, self.labels = self.labels, []
        return labels, summaries

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, so an owner that can be pickled takes the calls first."""
        return CallLog, (self.binning,)
