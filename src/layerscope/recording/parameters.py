"""Records weights, their gradients and their updates, around the optimizer's step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from ..kernels.torch_private import scale_left_to, unobserved
from ..sites import Site
from .batch import Owner
from .distributed import is_dtensor, own_part
from .probe import Probe
from .recorder import Recorder

Place = tuple[nn.Module, str]  # not the parameter itself, which sharding or loading may replace


class ParameterTap:
    def __init__(
        self, recorder: Recorder, places: dict[str, Place], kinds: Collection[str]
    ) -> None:
        self._recorder = recorder
        self._places = places
        self._kinds = kinds
        self._probes: dict[Owner, Probe] = {}
        self._depth = 0  # an optimizer may step another one inside it
        self._has_optimizer = False
        self._before: dict[str, tuple[Tensor, Tensor]] = {}
        self._stepped_in: str | None = None  # the mode at this step's optimizer step

    def attach(self, optimizers: Sequence[Optimizer]) -> list[RemovableHandle]:
        """Without optimizers, any that steps these parameters is followed."""
        self._has_optimizer = bool(optimizers)
        before, after = (
            torch.compiler.disable(self._before_step),
            torch.compiler.disable(self._after_step),
        )
        if not optimizers:
            return [
                register_optimizer_step_pre_hook(before),
                register_optimizer_step_post_hook(after),
            ]
        return [
            handle
            for o in optimizers
            for handle in (o.register_step_pre_hook(before), o.register_step_post_hook(after))
        ]

    def end_step(self) -> None:
        if self._recorder.on:
            # With no optimizer, the gradients are those that are there. A scaler implies one.
            if not self._has_optimizer and self._recorder.loss_scale is None:
                self._record_gradients(dict(self._parameters()), None)
            if "weight" in self._kinds:
                for name, parameter in self._parameters():
                    self._record(name, "weight", parameter)
        self._depth, self._before, self._stepped_in = 0, {}, None

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._depth += 1
        if self._depth > 1 or not self._recorder.wanted():
            return None
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        parameters = {name: p for name, p in self._parameters() if id(p) in held}
        if not parameters:
            return None
        self._stepped_in, self._has_optimizer = self._mode(), True
        if "update" in self._kinds:
            self._copy(parameters)

        def record() -> None:
            self._record_gradients(parameters, scale_left_to(optimizer))

        # With a closure, the backward pass has yet to run. args[0] is the optimizer itself.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": _then_once(kwargs["closure"], record)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], _then_once(args[1], record), *args[2:]), kwargs
        record()
        return None

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        while self._depth == 0 and self._before:
            name = next(iter(self._before))
            parameter, before = self._before.pop(name)
            with unobserved():
                torch.sub(self._own(name, "update", parameter), before, out=before)
            self._record(name, "update", before)

    def _copy(self, parameters: dict[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            if (own := self._own(name, "update", parameter)) is not None:
                try:
                    with unobserved():
                        self._before[name] = parameter, own.clone()
                except torch.OutOfMemoryError:
                    self._before = {}
                    self._recorder.skip(Site(name, "update"), "no memory for a copy of the weights")
                    return

    def _record_gradients(self, parameters: dict[str, Tensor], scale: Tensor | None) -> None:
        if "weight_gradient" not in self._kinds:
            return
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        for name, gradient in gradients.items():
            self._record(name, "weight_gradient", gradient, scale)

    def _own(self, name: str, kind: str, parameter: Any) -> Any:
        if not is_dtensor(parameter):
            return parameter
        self._recorder.catalog.meshes[Site(name, kind)] = parameter.device_mesh
        return own_part(parameter)

    def _parameters(self) -> Iterator[tuple[str, Tensor]]:
        for name, (module, attribute) in self._places.items():
            parameter = getattr(module, attribute, None)
            if parameter is not None and not nn.parameter.is_lazy(parameter):
                yield name, parameter

    def _mode(self) -> str:
        return "train" if self._recorder.catalog.model.training else "eval"

    def _record(self, name: str, kind: str, x: Tensor, scale: Tensor | None = None) -> None:
        owner = Owner(Site(name, kind), self._stepped_in or self._mode())
        if owner not in self._probes:
            self._probes[owner] = Probe(self._recorder, owner)
        if scale is None:
            self._probes[owner].record(x)
        else:
            self._probes[owner].record_slowly(x, scale)


def _then_once(closure: Callable[[], Any], action: Callable[[], None]) -> Callable[[], Any]:
    pending = [action]

    def wrapped() -> Any:
        loss = closure()
        if pending:
            pending.pop()()
        return loss

    return wrapped
