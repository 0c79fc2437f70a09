"""Chooses the kernel for a device and calls it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import torch

from ..notices import warn
from . import _native, cuda, fallback
from .binning import Binning
from .gate import DTYPE_CODES
from .torch_private import DLPACK_EXCHANGE, raw_cuda_stream, unobserved

_cpu_falls_back = False


def cpu_kernels() -> list[str]:
    """Those that run here, the fastest first. "torch" is the fallback."""
    return [*_native.INSTRUCTION_SETS, "torch"]


def cpu_kernel() -> str:
    return "torch" if _cpu_falls_back else _native.instruction_set()


def use_cpu_kernel(name: str) -> None:
    global _cpu_falls_back
    if name not in cpu_kernels():
        raise ValueError(
            f"LAYERSCOPE_CPU is {name!r}, but this processor runs {', '.join(cpu_kernels())}"
        )
    _cpu_falls_back = name == "torch"
    if not _cpu_falls_back:
        _native.select_instruction_set(name)


@functools.cache
def has_device_kernel(device: torch.device) -> bool:
    """Warns, once for each device, if it has none."""
    reason = cuda.why_unusable(device.index) if device.type == "cuda" else "it has no native kernel"
    if reason:
        warn(f"using the slower fallback in torch operations on {device}: {reason}")
    return not reason


def is_native(device: torch.device) -> bool:
    return not _cpu_falls_back if device.type == "cpu" else has_device_kernel(device)


def stream_key(device: torch.device) -> object:
    """Tells the streams of a device apart."""
    if device.type == "cuda":
        return raw_cuda_stream(device.index)
    return current_stream(device)


def current_stream(device: torch.device) -> torch.Stream | None:
    if device.type == "cuda":
        # Freeing a generic torch.Event on a new thread sets device 0, and so makes a context there.
        return torch.cuda.current_stream(device)
    return torch.accelerator.current_stream(device) if has_streams(device) else None


@functools.cache
def has_streams(device: torch.device) -> bool:
    accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


class RowWriter:
    """Adds tensors to one row, always on the stream that was current when it was made.

    `factor` (float32) multiplies each value and `enabled` (int32) switches recording. Both are
    scalars on the row's device, which the kernel reads when it runs.
    """

    def __init__(
        self,
        row: torch.Tensor,
        binning: Binning,
        factor: torch.Tensor | None = None,
        enabled: torch.Tensor | None = None,
    ) -> None:
        self._arguments = row, binning, factor, enabled  # which also keeps their memory alive
        self._launch: tuple[int, int, int] | None = None
        self._is_native = is_native(row.device)
        if not self._is_native:
            return
        addresses = (0 if scalar is None else scalar.data_ptr() for scalar in (factor, enabled))
        self._target = _native.Target(row.data_ptr(), *binning, *addresses)
        if not row.is_cpu:
            device = row.device.index
            stream = raw_cuda_stream(device)
            self._launch = cuda.scratch(device).address(stream), device, stream

    def quick_adder(self) -> Callable[[torch.Tensor], bool] | None:
        """For callers that count nanoseconds, if the CPU kernel is in use. Keep this writer alive.

        It takes a plain Tensor with no negative bit and no storage offset, which need not have
        passed the gate. It returns False, having added nothing, if it cannot read that.
        """
        if self._launch or not self._is_native:
            return None
        return self._target.quick_adder(DLPACK_EXCHANGE, torch.get_num_threads)

    def move_to(self, rows: torch.Tensor, index: int) -> None:
        """Makes `rows[index]` the row. The caller keeps `rows` alive."""
        if self._is_native:
            self._target.point_at(rows.data_ptr() + 8 * index * rows.shape[1])
        else:
            with unobserved():
                self._arguments = (rows[index], *self._arguments[1:])

    def add(self, x: torch.Tensor) -> None:
        """`x` has passed the gate and is on the row's device."""
        dtype = DTYPE_CODES[x.dtype]
        if self._launch:
            self._target.add_cuda(x.data_ptr(), dtype, x.shape, x.stride(), *self._launch)
        elif self._is_native:
            self._target.add_cpu(x.data_ptr(), dtype, x.shape, x.stride(), torch.get_num_threads())
        else:
            fallback.accumulate(x, *self._arguments)


if _forced := os.environ.get("LAYERSCOPE_CPU"):
    use_cpu_kernel(_forced)
