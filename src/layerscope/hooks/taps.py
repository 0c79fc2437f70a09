"""The module hooks that hand inputs, activations and gradients to a listener.

A forward inside a backward pass is a checkpoint's recomputation. Its values were counted the first
time, but in the reentrant mode only this run gets gradients.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..data.sites import Site
from ..kernels.streams import streams_of
from ..kernels.torch_private import (
    backward_pass_id,
    hook_unless_view,
    in_backward_of_several_outputs,
    in_pipeline_rehearsal,
    in_pipeline_stage,
    is_jit_tracing,
    never_a_compiled_frame,
)
from ..notices import first_line
from . import compiled
from .containers import floating_tensors_in
from .gradients import on_gradient_in_any_shape
from .listener import HasMode, Listener, Receiver, Source, mode_name

_Record = Callable[[Tensor | None], None]


class _Tap:
    """Names the tensors that pass one place, and finds their receivers."""

    def __init__(self, listener: Listener, model: HasMode, name: str) -> None:
        self._listener, self._gate = listener, listener.gate
        self._model = model
        self._name = name
        self._names: dict[str, str] = {}
        self._receivers: dict[tuple[Any, ...], Receiver] = {}
        self._warmed_up: set[tuple[Any, ...]] = set()
        self._handles = compiled.Handles(self._from_graph)
        self._is_staged = False  # whether one of torch's pipeline schedules runs this module

    def _take(self, x: Tensor, path: str, kind: str) -> None:
        """A tensor of the forward pass."""
        if is_compiling():
            compiled.emit(x, self._handles, path, kind, self._model.training)
        elif self._listener.wanted() and backward_pass_id() == -1 and not is_jit_tracing():
            receiver = self._receiver(path, kind, self._model.training)
            if not (self._is_staged and in_pipeline_rehearsal()):
                receiver.record(x)

    def _from_graph(self, x: Tensor, path: str, kind: str, training: bool, is_shard: bool) -> None:
        if not self._gate.awake or (kind != "gradient" and backward_pass_id() != -1):
            return
        # torch may warm a CUDA graph up in a step that is skipped, and its kernels must load then.
        form = path, kind, x.dtype, x.is_contiguous()
        is_warm_up = form not in self._warmed_up and streams_of(x.device).can_capture
        if is_warm_up or self._listener.wanted():
            self._warmed_up.add(form)
            may_be_made_up = kind == "gradient" and in_backward_of_several_outputs()
            receiver = self._receiver(path, kind, training, is_shard, may_be_made_up)
            if not (self._is_staged and in_pipeline_rehearsal()):
                receiver.record(x)

    def _receiver(self, path: str, kind: str, training: bool, *facts: bool) -> Receiver:
        key = path, kind, training, *facts
        if key not in self._receivers:
            self._is_staged |= in_pipeline_stage()
            source = Source(Site(self._site_name(path), kind), mode_name(training), *facts)
            self._receivers[key] = self._listener.receiver(source)
        return self._receivers[key]

    def _site_name(self, path: str) -> str:
        """The first path ever seen keeps the plain name: a later call may put another one first."""
        path = path or "[0]"
        name = self._name + path if self._names else self._name
        return self._names.setdefault(self._meaning(path), name)

    def _meaning(self, path: str) -> str:
        return path


class NamedTap(_Tap):
    """For `monitor.record`, where the path is the whole name."""

    def __call__(self, name: str, x: Tensor) -> None:
        self._take(x, name, "activation")

    def _site_name(self, path: str) -> str:
        return path


class InputTap(_Tap):
    """Runs before the module, which may change its input in place."""

    def __init__(
        self, listener: Listener, model: HasMode, name: str, forward: Callable[..., Any]
    ) -> None:
        super().__init__(listener, model, name)
        try:
            self._parameters = list(inspect.signature(forward).parameters.values())
        except ValueError:  # a built-in forward has no signature
            self._parameters = []

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_compiling() or self._gate.awake:
            for path, x in floating_tensors_in(args) + floating_tensors_in(kwargs):
                self._take(x, path, "input")

    def _meaning(self, path: str) -> str:
        """An argument is one site, whether it comes by position or by keyword."""
        for index, parameter in enumerate(self._parameters):
            keyword = f"[{parameter.name!r}]"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and path.startswith(keyword):
                return f"[{index}]{path.removeprefix(keyword)}"
        return path


class OutputTap(_Tap):
    def __init__(
        self, listener: Listener, model: HasMode, name: str, kinds: Collection[str]
    ) -> None:
        super().__init__(listener, model, name)
        self._activation = "activation" in kinds
        self._gradient = "gradient" in kinds
        # By path and mode, what takes a tensor's values and what takes its gradient, if anything.
        self._takers: dict[tuple[str, bool], tuple[_Record | None, _Record | None]] = {}

    def __call__(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if is_compiling():
            return self._trace(output, (args, kwargs))
        gate = self._gate
        if not (gate.on or (gate.awake and self._listener.wanted())) or is_jit_tracing():
            return
        if type(output) is Tensor and output.is_floating_point():  # the usual case
            return self._observe("", output, args, kwargs)
        for path, x in floating_tensors_in(output):
            self._observe(path, x, args if x is output else (args, output), kwargs)

    def _observe(
        self, path: str, x: Tensor, others: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        key = path, self._model.training
        take_values, take_gradient = self._takers.get(key) or self._find_takers(*key)
        if self._is_staged:
            if in_pipeline_rehearsal():
                return
            take_gradient = take_gradient and _only_once(take_gradient)
        if take_values and backward_pass_id() == -1:
            take_values(x)
        if take_gradient:
            try:
                if not hook_unless_view(x, take_gradient):
                    on_gradient_in_any_shape(x, (*others, *kwargs.values()), take_gradient)
            except Exception as error:
                self._listener.skip(Site(self._site_name(path), "gradient"), first_line(error))

    def _find_takers(self, path: str, training: bool) -> tuple[_Record | None, _Record | None]:
        self._takers[path, training] = (
            self._receiver(path, "activation", training).record if self._activation else None,
            self._receiver(path, "gradient", training).record if self._gradient else None,
        )
        return self._takers[path, training]

    def _trace(self, output: Any, inputs: Any) -> None:
        for path, x in floating_tensors_in(output):
            if self._activation:
                self._take(x, path, "activation")
            if self._gradient:
                others = inputs if isinstance(output, Tensor) else (inputs, output)
                compiled.emit_gradient(x, others, self._handles, path, self._model.training)


def _only_once(record: _Record) -> _Record:
    """Zero-bubble schedules run a layer's backward twice: for its inputs, then for its weights."""
    waiting = [record]
    return lambda gradient: waiting.pop()(gradient) if waiting else None


never_a_compiled_frame(InputTap.__call__, OutputTap.__call__, NamedTap.__call__)
