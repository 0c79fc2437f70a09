"""What a CUDA launch needs besides the tensor: a usable device, and scratch for its stream."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable

import torch

from . import _native
from .gate import Unreadable
from .torch_private import unobserved

_SLAB = 8  # scratch areas that are allocated together


@functools.cache
def why_unusable(device: int) -> str:
    if not _native.CUDA_ARCHITECTURES:
        return "layerscope was built without nvcc; put nvcc on PATH and install it again"
    if torch.version.hip:
        return "this torch drives an AMD GPU"
    return _native.probe_cuda(device)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def prepare_this_thread(devices: Iterable[torch.device]) -> bool:
    """Whether a background thread may now use these devices without spoiling a graph's capture."""
    for device in devices:
        if device.type == "cuda":
            if why_unusable(device.index):
                return False
            torch.cuda.set_device(device)  # or the next call would make a context on device 0
            _native.ignore_captures_on_this_thread()
    return True


class Scratch:
    """One device's scratch areas, one for each stream.

    A graph is captured on a stream that was not seen before and cannot allocate, so spares are
    kept. Nothing is ever freed, since a graph may hold the address.
    """

    def __init__(self, device: int) -> None:
        self._device = torch.device("cuda", device)
        self._lock = threading.Lock()
        self._taken: dict[int, torch.Tensor] = {}
        self._spare: list[tuple[torch.Tensor, torch.cuda.Event]] = []

    def restock(self) -> None:
        if len(self._spare) < _SLAB // 2 and not is_capturing():
            with unobserved():
                shape = (_SLAB, _native.SCRATCH_BYTES)
                slab = torch.zeros(shape, dtype=torch.uint8, device=self._device)
                zeroed = torch.cuda.current_stream(self._device).record_event()
                self._spare[:0] = [(area, zeroed) for area in slab]

    def address(self, stream: int) -> int:
        """For the current stream, whose handle is `stream`."""
        with self._lock:
            if stream not in self._taken:
                self.restock()
                if not self._spare:
                    raise Unreadable("a CUDA graph is being captured; run one warm-up step first")
                self._taken[stream], zeroed = self._spare.pop()
                if not is_capturing():  # a capture begins with a device-wide wait
                    torch.cuda.current_stream(self._device).wait_event(zeroed)
            return self._taken[stream].data_ptr()


scratch = functools.cache(Scratch)
