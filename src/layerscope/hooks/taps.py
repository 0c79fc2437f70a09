"""The module hooks that hand inputs, activations and gradients to a listener.

A forward inside a backward pass is a checkpoint's recomputation. Its values were counted the first
time, but in the reentrant mode only this run gets gradients.
"""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..data.sites import Site
from ..kernels.streams import streams_of
from ..kernels.torch_private import (
    backward_pass_id,
    in_backward_of_several_outputs,
    in_pipeline_rehearsal,
    in_pipeline_stage,
    is_jit_tracing,
    never_a_compiled_frame,
)
from ..notices import first_line
from . import compiled
from .containers import floating_tensors_in
from .flow import Flow
from .gradients import hand_gradient_to, on_gradient_in_any_shape
from .listener import Gate, HasMode, Listener, Receiver, Source, Switch, mode_name
from .passes import GradPasses, in_traced_pause, traced_pass_has_gradients


class Surroundings(NamedTuple):
    """What all taps of a monitor share."""

    listener: Listener
    model: HasMode
    passes: GradPasses | None = None
    flow: Flow | None = None


class Tap:
    """Names the tensors that pass one place, and finds their receivers."""

    def __init__(
        self, around: Surroundings, name: str, gate: Gate, in_graphs: Switch | None
    ) -> None:
        self._listener, self._model, self._passes, self._flow = around
        self._pauses = around.listener.pauses
        self._name, self.gate, self._in_graphs = name, gate, in_graphs
        self._names: dict[str, str] = {}
        self._receivers: dict[tuple[Any, ...], Receiver] = {}
        self._handles = compiled.Handles(self._route)
        self._is_staged = False  # whether one of torch's pipeline schedules runs this module

    def _take(self, x: Tensor, path: str, kind: str) -> None:
        """A tensor of an eager forward pass."""
        if self._gate_of(path).wanted() and backward_pass_id() == -1 and not is_jit_tracing():
            receiver = self._receiver(path, kind, self._model.training)
            if not self._is_left_out(not torch.is_grad_enabled()):
                receiver.record(x)

    def _is_left_out(self, gradients_are_off: bool) -> bool:
        if self._passes is not None and self._passes.leaves_out(gradients_are_off):
            return True
        return self._is_staged and in_pipeline_rehearsal()

    def _is_in_graph(self) -> bool:
        """Dynamo guards on each attribute that it reads, so this reads as few as it can."""
        if self._in_graphs is not None and not self._in_graphs.on:
            return False
        return not (in_traced_pause() and in_traced_pause(self._pauses.number))

    def _has_traced_gradients(self) -> bool:
        return traced_pass_has_gradients(torch.is_grad_enabled()) or self._passes is None

    def _emit(self, x: Tensor, path: str, kind: str) -> None:
        training = self._model.training
        compiled.emit(x, self._handles, path, kind, training, self._has_traced_gradients())

    def _route(self, place: compiled.Place) -> compiled.Route:
        """What takes the tensors that a compiled graph has at this place."""
        tap, gate, pauses = weakref.ref(self), self._gate_of(place.path), self._pauses
        is_gradient, has_passes = place.kind == "gradient", self._passes is not None
        warmed_up: set[tuple[Any, ...]] = set()
        usual: dict[bool, Receiver] = {}  # by whether a gradient may be made up

        def route(x: Tensor) -> None:
            if not gate.awake:
                return
            if is_gradient or backward_pass_id() != -1:
                is_paused = pauses.made_nodes and pauses.made_current_node(not is_gradient)
                if is_paused or not is_gradient:
                    return
            may_be_made_up = is_gradient and in_backward_of_several_outputs()
            if gate.on and may_be_made_up in usual:
                return usual[may_be_made_up].record(x)
            # torch may warm a CUDA graph up in a step that is skipped, and kernels must load then.
            form = x.dtype, x.is_contiguous()
            is_warm_up = form not in warmed_up and streams_of(x.device).can_capture
            if (is_warm_up or gate.wanted()) and (owner := tap()):
                warmed_up.add(form)
                receiver = owner._receiver(*place[:3], place.is_shard, may_be_made_up)
                if is_gradient or not (has_passes or owner._is_staged):
                    usual[may_be_made_up] = receiver
                if is_gradient or not owner._is_left_out(not place.has_gradients):
                    receiver.record(x)

        return route

    def _receiver(self, path: str, kind: str, training: bool, *facts: bool) -> Receiver:
        key = path, kind, training, *facts
        if key not in self._receivers:
            self._is_staged |= in_pipeline_stage()
            site, interval = Site(self._site_name(path), kind), self._gate_of(path).interval
            source = Source(site, mode_name(training), interval, *facts)
            self._receivers[key] = self._listener.receiver(source)
        return self._receivers[key]

    def _gate_of(self, path: str) -> Gate:
        return self.gate

    def _site_name(self, path: str) -> str:
        """The first path ever seen keeps the plain name: a later call may put another one first."""
        path = path or "[0]"
        name = self._name + path if self._names else self._name
        return self._names.setdefault(self._meaning(path), name)

    def _meaning(self, path: str) -> str:
        return path


class NamedTap(Tap):
    """For `monitor.record`, where the path is the whole name."""

    def __init__(self, around: Surroundings) -> None:
        super().__init__(around, "", around.listener.any_gate, around.listener.named_in_graphs)
        self._gates: dict[str, Gate] = {}

    def __call__(self, name: str, x: Tensor) -> None:
        if not is_compiling():
            self._take(x, name, "activation")
        elif self._is_in_graph():
            self._emit(x, name, "activation")

    def _gate_of(self, path: str) -> Gate:
        if path not in self._gates:
            self._gates[path] = self._listener.gate(Site(path, "activation"))
        return self._gates[path]

    def _site_name(self, path: str) -> str:
        return path


class InputTap(Tap):
    """Runs before the module, which may change its input in place."""

    def __init__(self, around: Surroundings, name: str, forward: Callable[..., Any]) -> None:
        gate = around.listener.gate(Site(name, "input"))
        super().__init__(around, name, gate, gate.in_graphs)
        try:
            self._parameters = list(inspect.signature(forward).parameters.values())
        except ValueError:  # a built-in forward has no signature
            self._parameters = []

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_in_graph() if is_compiling() else self.gate.awake:
            take = self._emit if is_compiling() else self._take
            for path, x in floating_tensors_in(args) + floating_tensors_in(kwargs):
                take(x, path, "input")

    def _meaning(self, path: str) -> str:
        """An argument is one site, whether it comes by position or by keyword."""
        for index, parameter in enumerate(self._parameters):
            keyword = f"[{parameter.name!r}]"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and path.startswith(keyword):
                return f"[{index}]{path.removeprefix(keyword)}"
        return path


class OutputTap(Tap):
    def __init__(self, around: Surroundings, name: str, kinds: Collection[str]) -> None:
        gate = around.listener.gate(Site(name, "activation"))
        super().__init__(around, name, gate, gate.in_graphs)
        self._activation = "activation" in kinds
        self._gradient = "gradient" in kinds
        # By path and mode, what takes a tensor's values and what takes its gradient, if anything.
        self._takers: dict[tuple[str, bool], tuple[Receiver | None, Receiver | None]] = {}

    def __call__(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if is_compiling():
            return self._trace(output, (args, kwargs))
        gate = self.gate
        if not (gate.on or (gate.awake and gate.wanted())) or is_jit_tracing():
            return
        if type(output) is Tensor and output.is_floating_point():  # the usual case
            return self._observe("", output, args, kwargs)
        tensors = floating_tensors_in(output)
        if not tensors and self._flow:
            self._flow.without_tensors.add(self._name)
        for path, x in tensors:
            self._observe(path, x, args if x is output else (args, output), kwargs)

    def _observe(
        self, path: str, x: Tensor, others: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        key = path, self._model.training
        values, gradient = self._takers.get(key) or self._find_takers(*key)
        if backward_pass_id() != -1:
            if self._pauses.made_nodes and self._pauses.made_current_node(is_recomputing=True):
                return
        elif (self._passes or self._is_staged) and self._is_left_out(not torch.is_grad_enabled()):
            return
        else:
            if values:
                values.record(x)
            if self._flow and self._flow.is_learning:
                self._learn(self._flow, path, x, others, kwargs)
        if gradient:
            try:
                if self._is_staged or self.gate.is_paused:
                    on_gradient_in_any_shape(x, (others, kwargs), self._careful(gradient))
                else:
                    hand_gradient_to(gradient, x, others, kwargs)
            except Exception as error:
                self._listener.skip(Site(self._site_name(path), "gradient"), first_line(error))

    def _learn(self, flow: Flow, path: str, x: Tensor, others: Any, kwargs: Any) -> None:
        with contextlib.suppress(RuntimeError):  # for an odd tensor, the order of execution serves
            flow.note(self._site_name(path), x, (others[0] if path else others, kwargs))

    def _careful(self, receiver: Receiver) -> Callable[[Tensor | None], None]:
        """Zero-bubble schedules run a layer's backward twice: for its inputs, then for its weights.

        A hook is added in a pause only for the sake of a CUDA graph, and must not outlast it.
        """
        waiting, gate, began_paused = [receiver], self.gate, self.gate.is_paused

        def record(gradient: Tensor | None) -> None:
            if waiting and (gate.is_paused or not began_paused):
                waiting.pop().record(gradient)

        return record

    def _find_takers(self, path: str, training: bool) -> tuple[Receiver | None, Receiver | None]:
        self._takers[path, training] = (
            self._receiver(path, "activation", training) if self._activation else None,
            self._receiver(path, "gradient", training) if self._gradient else None,
        )
        return self._takers[path, training]

    def _trace(self, output: Any, inputs: Any) -> None:
        if not self._is_in_graph():
            return
        for path, x in floating_tensors_in(output):
            if self._activation:
                self._emit(x, path, "activation")
            if self._gradient and self._has_traced_gradients():
                others = inputs if isinstance(output, Tensor) else (inputs, output)
                compiled.emit_gradient(x, others, self._handles, path, self._model.training)


never_a_compiled_frame(InputTap.__call__, OutputTap.__call__, NamedTap.__call__)
