"""Makes the CPU a CUDA device: real NVRTC, cuda-bindings and launcher, over the emulator."""

import contextlib
import ctypes
import ctypes.util
import functools
import tempfile
from pathlib import Path

import pytest
import torch

from layerscope.kernels import _native, dispatch, streams
from layerscope.kernels.cuda.kernels import Kernels
from tests.native import harness

CPU = torch.device("cpu")


class Controls(ctypes.Structure):
    """As in emulator/libcuda.h."""

    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in (
            *("processors", "capability", "driver_version", "launch_error", "spoils_rows"),
            *("skips_launches", "is_capturing", "launches", "loads", "last_blocks", "last_kernel"),
        )
    )

    @property
    def last_name(self):
        return list(_native.CUDA_KERNELS)[self.last_kernel]


@functools.cache
def libcuda(path=None):
    """Once it is loaded, its name stands for the driver throughout this process."""
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a real driver, on which `make test-gpu` runs the same code")
    torch.cuda.is_available()  # so that a CUDA build of torch has made up its mind
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(str(path or harness.build_libcuda(Path(folder))))


class InstantStream:
    """The emulator's launches are done when they return, so this is its own event too."""

    def record_event(self):
        return self

    def wait_event(self, event):
        pass

    def query(self):
        return True

    def synchronize(self):
        pass


class EmulatedGpu(streams.Streams):
    can_capture = True

    def __init__(self, library):
        super().__init__(CPU)
        self.controls = Controls.in_dll(library, "emulator_controls")
        self.replay = library.emulator_replay
        self._library, self._stream = library, InstantStream()

    def current(self):
        return self._stream

    def is_capturing(self):
        return bool(self.controls.is_capturing)

    def restart(self):
        """Forgets the kernels, as a new process would."""
        self.kernels = dispatch.DEVICE_KERNELS[CPU] = Kernels(self)

    @contextlib.contextmanager
    def capture(self):
        """Our launches inside are kept for `replay`. torch's own operations just run."""
        self._library.emulator_forget_graph()
        self.controls.is_capturing = 1
        try:
            yield
        finally:
            self.controls.is_capturing = 0


@contextlib.contextmanager
def emulated_gpu(path=None):
    gpu = streams.KNOWN[CPU] = EmulatedGpu(libcuda(path))
    defaults = bytes(gpu.controls)
    try:
        gpu.restart()
        yield gpu
    finally:
        ctypes.memmove(ctypes.addressof(gpu.controls), defaults, len(defaults))
        streams.KNOWN.pop(CPU)
        dispatch.DEVICE_KERNELS.pop(CPU, None)
