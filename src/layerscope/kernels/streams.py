"""All that differs from one kind of device to another: streams, events, copies and graph capture.

The rest of the package asks `streams_of(device)`, so a test can put a device of its own there.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native
from .torch_private import raw_cuda_stream, unobserved
from .whole import Call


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
    """A device without streams. Its work is done when a call returns."""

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
        """A lasting copy on the device. `x` may be freed at once."""
        with unobserved():
            # CUDA has read the memory when the call returns. MPS would read it later.
            return self.empty(x.shape, x.dtype).copy_(x, non_blocking=self.device.type == "cuda")

    def moving(self, target: Tensor, source: Tensor) -> list[Call]:
        """The calls that copy some rows and then empty them, on the current stream."""
        return [(target.copy_, source), (source.zero_,)]

    def to_host(self, x: Tensor, snapshot: bool = False) -> Copy:
        """Starts the copy on the current stream. On the host, only a `snapshot` is copied."""
        stream = self.current()
        with unobserved():
            copy = x.to("cpu", non_blocking=stream is not None, copy=snapshot)
        return Copy(copy, None if stream is None else stream.record_event())

    def prepare_thread(self) -> bool:
        """Whether a background thread may now use the device without disturbing the training."""
        return True


class _HostStreams(Streams):
    """It avoids torch's thread pool, which is slow to wake and hangs in a forked child."""

    def moving(self, target: Tensor, source: Tensor) -> list[Call]:
        return [(_native.move_rows, target.numpy(), source.numpy())]

    def to_host(self, x: Tensor, snapshot: bool = False) -> Copy:
        with unobserved():
            return Copy(torch.from_numpy(x.numpy().copy()) if snapshot else x)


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
        stream, made = self.current(), []

        def allocate() -> None:
            self.prepare_thread()
            torch.cuda.set_stream(stream)  # a block is reused only on the stream that it came from
            with contextlib.suppress(RuntimeError):  # the caller's own attempt raises it again
                made.append(Streams.empty(self, shape, dtype))

        if threading.main_thread().is_alive():  # no thread can start while Python exits
            thread = threading.Thread(target=allocate)
            thread.start()
            thread.join()
        return made[0] if made else super().empty(shape, dtype)

    def prepare_thread(self) -> bool:
        from .cuda import driver

        torch.cuda.set_device(self.device)  # or the next call would make a context on device 0
        return driver.ignore_captures_on_this_thread()


class StreamOrder:
    """Orders our copies and resets among the kernels of all streams. The host never waits."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._with_kernels: set[Any] = set()
        self._last_work: Any = None  # an event

    def admit_current(self) -> None:
        """The current stream is about to get kernels."""
        if current := self._streams.current():
            self._with_kernels.add(current)
            if not self._streams.is_capturing():  # a capture begins with a device-wide wait
                self.begin(between_kernels=False)

    def begin(self, between_kernels: bool) -> None:
        """What follows comes after our earlier work, and if asked after all kernels so far."""
        if current := self._streams.current():
            if self._last_work is not None:
                current.wait_event(self._last_work)
            for stream in self._with_kernels - {current} if between_kernels else ():
                current.wait_stream(stream)

    def end(self, between_kernels: bool) -> None:
        """Our later work, and if asked all later kernels, come after what was just queued."""
        if current := self._streams.current():
            self._last_work = current.record_event()
            for stream in self._with_kernels - {current} if between_kernels else ():
                stream.wait_event(self._last_work)

    @contextlib.contextmanager
    def in_turn(self, between_kernels: bool) -> Iterator[None]:
        self.begin(between_kernels)
        try:
            yield
        finally:
            self.end(between_kernels)


KNOWN: dict[torch.device, Streams] = {}


def streams_of(device: torch.device) -> Streams:
    if device not in KNOWN:
        accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator()
        if device.type == "cpu":
            KNOWN[device] = _HostStreams(device)
        elif device.type == "cuda":
            KNOWN[device] = _CudaStreams(device)
        elif accelerator is not None and accelerator.type == device.type:
            KNOWN[device] = _AcceleratorStreams(device)
        else:
            KNOWN[device] = Streams(device)
    return KNOWN[device]
