"""What the tools here share: hooks that only listen, and gradients in their output's structure."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..hooks.gradients import on_gradient
from ..kernels.torch_private import after_this_backward_pass, never_a_compiled_frame
from .values import Packer, unpack


class Listener:
    """A module hook that runs as plain Python, also in a compiled model, and changes nothing."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = torch.compiler.disable(function)

    def __call__(self, *args: Any) -> None:
        self._function(*args)


never_a_compiled_frame(Listener.__call__)


class OutputGradients:
    """Calls `receiver` once in each backward pass, with the gradients shaped like `output`.

    Where a tensor gets no gradient there is None. No tensor of the forward pass is kept.
    """

    def __init__(self, output: Any, receiver: Callable[[Any], None]) -> None:
        packer = Packer(lambda x: x)
        self._packed, self._classes = packer.pack(output), packer.classes
        self._receiver = receiver
        self._arrived: dict[int, Tensor | None] = {}
        self._expected = sum(
            bool(on_gradient(x, functools.partial(self._receive, index)))
            for index, x in packer.originals().items()
        )

    def _receive(self, index: int, gradient: Tensor | None) -> None:
        self._arrived[index] = gradient
        if len(self._arrived) == self._expected:
            self._deliver()
        elif len(self._arrived) == 1:  # an unused output never gets its gradient
            after_this_backward_pass(self._deliver)

    def _deliver(self) -> None:
        arrived, self._arrived = self._arrived, {}
        if any(gradient is not None for gradient in arrived.values()):
            self._receiver(unpack(self._packed, arrived.get, self._classes, lambda text: None))


@contextlib.contextmanager
def state_preserved(model: nn.Module) -> Iterator[None]:
    """Restores the buffers, such as BatchNorm's statistics, and the random state."""
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    gpus = {x.device for x in (*model.parameters(), *model.buffers()) if x.is_cuda}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(list(gpus)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, name, buffer, saved in buffers:
            setattr(module, name, buffer)
            with torch.inference_mode(buffer.is_inference()):
                buffer.data.copy_(saved)  # through .data, a graph that saved it stays valid
