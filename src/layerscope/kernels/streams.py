"""All that differs from one kind of device to another: streams, events, copies and graph capture.

The rest of the package asks `streams_of(device)`, so a test can put a device of its own there.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .torch_private import raw_cuda_stream, unobserved


class Copy(NamedTuple):
    """A tensor on its way to the host."""

    tensor: Tensor
    event: Any = None

    def has_arrived(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> Tensor:
        if self.event is not None:
            self.event.synchronize()
        return self.tensor


class Streams:
    """A device without streams, such as the CPU. Its work is done when a call returns."""

    can_capture = False
    """Whether a graph may replay this device's work without running any Python."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def current(self) -> Any:
        """The current stream, which is used as a `torch.Stream` is, or None."""
        return None

    def handle(self) -> int:
        """A number that tells the current stream from the device's others."""
        return 0

    def is_capturing(self) -> bool:
        return False

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory that may be kept for as long as we like, wherever this is called from."""
        with unobserved():
            return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Likewise. It is zeroed on the current stream."""
        with unobserved():
            return self.empty(shape, dtype).zero_()

    def from_host(self, x: Tensor) -> Tensor:
        """A lasting copy on the device. It is made on the current stream, without a wait."""
        with unobserved():
            return self.empty(x.shape, x.dtype).copy_(x, non_blocking=True)

    def to_host(self, x: Tensor) -> Copy:
        """Starts the copy on the current stream. What is on the host already is not copied."""
        stream = self.current()
        with unobserved():
            copy = x.to("cpu", non_blocking=stream is not None)
        return Copy(copy, None if stream is None else stream.record_event())

    def prepare_thread(self) -> bool:
        """Whether a background thread may now use the device without disturbing the training."""
        return True


class _AcceleratorStreams(Streams):
    def current(self) -> Any:
        return torch.accelerator.current_stream(self.device)

    def handle(self) -> int:
        return self.current().stream_id


class _CudaStreams(Streams):
    can_capture = True

    def current(self) -> Any:
        # Freeing a generic torch.Event on a new thread sets device 0, and so makes a context there.
        return torch.cuda.current_stream(self.device)

    def handle(self) -> int:
        return raw_cuda_stream(self.device.index)

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # While mode="reduce-overhead" warms a graph up, this thread's allocations go to the graph's
        # private pool, where torch rejects any that outlive the run. Other threads' do not.
        stream = self.current()

        def allocate() -> Tensor:
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(stream)  # a block is reused only on the stream that it came from
            return Streams.empty(self, shape, dtype)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(allocate).result()

    def prepare_thread(self) -> bool:
        from .cuda import driver

        torch.cuda.set_device(self.device)  # or the next call would make a context on device 0
        return driver.ignore_captures_on_this_thread()


KNOWN: dict[torch.device, Streams] = {}


def streams_of(device: torch.device) -> Streams:
    if device not in KNOWN:
        accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator()
        if device.type == "cuda":
            KNOWN[device] = _CudaStreams(device)
        elif accelerator is not None and accelerator.type == device.type:
            KNOWN[device] = _AcceleratorStreams(device)
        else:
            KNOWN[device] = Streams(device)
    return KNOWN[device]
