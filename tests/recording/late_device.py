"""Makes the CPU a device whose work is queued on streams, and finishes when a test says so.

Its memory starts as rubbish and cannot be read by the host, so a missing wait gives wrong numbers.
"""

import contextlib
import functools
import random
from collections import deque

import pytest
import torch
from torch.utils._pytree import tree_map_only

from layerscope.kernels import dispatch, native, streams

CPU = torch.device("cpu")


class Event:
    def __init__(self, device):
        self.device, self.is_done = device, False

    def query(self):
        return self.is_done

    def synchronize(self):
        self.device.waits += not self.is_done
        while not self.is_done:
            assert self.device.advance(), "the streams wait for each other"


class Stream:
    def __init__(self, device):
        self.device, self.work = device, deque()

    def record_event(self):
        event = Event(self.device)
        self.work.append(functools.partial(setattr, event, "is_done", True))
        return event

    def wait_event(self, event):
        self.work.append(event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    @property
    def can_go_on(self):
        return bool(self.work) and getattr(self.work[0], "is_done", True)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def around(plain):
        x = torch.Tensor._make_subclass(OnDevice, plain)
        x.plain = plain
        return x

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        plain = tree_map_only(OnDevice, lambda x: x.plain, args)
        work = functools.partial(operator, *plain, **(kwargs or {}))
        if operator._schema.is_mutable:
            streams.KNOWN[CPU].queue(work)
            return args[0]
        assert operator.is_view, f"{operator} would make the host wait"
        return tree_map_only(torch.Tensor, cls.around, work())


class LateDevice(streams.Streams):
    can_capture = True

    def __init__(self, seed):
        super().__init__(CPU)
        self.streams = [Stream(self), Stream(self)]
        self.index = 0  # of the current stream
        self.waits = 0
        self._random, self._memory = random.Random(seed), []

    def current(self):
        return self.streams[self.index]

    def handle(self):
        return self.index

    def empty(self, shape, dtype):
        self._memory.append(torch.full(shape, 85, dtype=dtype))
        return OnDevice.around(self._memory[-1])

    def to_host(self, x, snapshot=False):
        copy = torch.full(x.shape, 85, dtype=x.dtype)
        self.queue(functools.partial(copy.copy_, x.plain))
        return streams.Copy(copy, self.current().record_event())

    def prepare_thread(self):
        return False

    def queue(self, work):
        self.current().work.append(work)

    def advance(self, pieces=1):
        """Does so many pieces of work, on streams chosen at random. False if there were fewer."""
        for _ in range(pieces):
            if not (ready := [stream for stream in self.streams if stream.can_go_on]):
                return False
            if callable(work := self._random.choice(ready).work.popleft()):
                work()
        return True


@contextlib.contextmanager
def late_device(seed=0):
    device, add, add_channels = LateDevice(seed), native.add_to_row, native.add_to_channels

    def launch(target, x, loss_scale):
        device.queue(functools.partial(add, target, x.detach().clone(), loss_scale))

    def launch_channels(queue, x, *rest):
        device.queue(functools.partial(add_channels, queue, x.detach().clone(), *rest))

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(streams.KNOWN, CPU, device)
        patch.setattr(native, "add_to_row", launch)
        patch.setattr(native, "add_to_channels", launch_channels)
        patch.setattr(dispatch.RowWriter, "quick_adder", None)
        yield device
