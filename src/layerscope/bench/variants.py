"""Ways to run a training step: bare, watched, or with a reader of one's own on each tensor."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..recording.selection import select
from ..recording.watch import watch
from .models import Workload
from .timing import Job


def twin(model: nn.Module) -> nn.Module:
    """Modules of its own to take hooks, around the very same parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def bare(workload: Workload) -> Job:
    model = twin(workload.model)
    return lambda: workload.step(model)


def watched(workload: Workload, **options: Any) -> Job:
    model = twin(workload.model)
    monitor = watch(model, **options)

    def step() -> None:
        workload.step(model)
        monitor.step()

    step()
    if not monitor.history():
        raise RuntimeError("the benchmark's step ran no watched module")
    return step


def hooked(workload: Workload, read: Callable[[Tensor], object]) -> Job:
    """Plain forward and tensor hooks on every leaf."""
    model = twin(workload.model)

    def on_gradient(gradient: Tensor) -> None:
        read(gradient)

    def on_output(module: nn.Module, args: Any, output: Tensor) -> None:
        read(output.detach())
        output.register_hook(on_gradient)

    for module in select(model, None).values():
        module.register_forward_hook(on_output)
    return lambda: workload.step(model)
