"""Passes that are left out: those inside a pause, and those that begin without gradients."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from ..kernels.torch_private import (
    after_this_backward_pass,
    backward_pass_id,
    current_node_number,
    current_trace,
    in_custom_function,
    never_a_compiled_frame,
    next_node_number,
    run_when_traced,
)

_numbers = itertools.count()


class Pauses:
    """Knows which nodes of the autograd graph were made in a pause, by their sequence numbers.

    In eager mode such a node gets no hook. But a compiled backward pass holds our operator whenever
    it was made, and a reentrant checkpoint runs its forward pass again.
    """

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.made_nodes: list[range] = []
        """Those of this step and the one before it."""
        self._older = 0
        self._began_at = 0
        self._recomputation: tuple[int, bool] | None = None  # its backward pass, and the verdict

    def begin(self) -> None:
        self._began_at = next_node_number()

    def end(self) -> None:
        if made := range(self._began_at, next_node_number()):
            self.made_nodes.append(made)

    def end_step(self) -> None:
        self.made_nodes = self.made_nodes[self._older :]
        self._older, self._recomputation = len(self.made_nodes), None

    def made_current_node(self, is_recomputing: bool) -> bool:
        """A recomputation's own nodes are numbered by another thread, so they share its verdict."""
        task, outer = backward_pass_id(), self._recomputation
        if outer is not None and outer[0] != task:
            return outer[1]
        number = current_node_number()
        verdict = any(number in made for made in self.made_nodes)
        if is_recomputing:
            self._recomputation = task, verdict
            after_this_backward_pass(lambda: setattr(self, "_recomputation", None))
        return verdict


class GradPasses:
    """Hooks for `only_with_grad`. The outermost call of a module decides for all within it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._outermost: nn.Module | None = None
        self._lacks_gradients = False

    def begin(self, module: nn.Module, args: Any) -> None:
        if is_compiling():
            _begin_traced_call(torch.is_grad_enabled())
        elif self._outermost is None or module is self._model():
            self._lacks_gradients = _is_final(not torch.is_grad_enabled())
            self._outermost = module

    def end(self, module: nn.Module, args: Any, output: Any) -> None:
        if is_compiling():
            _end_traced_call()
        elif module is self._outermost:
            self._outermost = None

    def forget(self) -> None:
        """Ctrl-C leaves a call without running its hooks."""
        self._outermost = None

    def leaves_out(self, gradients_are_off: bool) -> bool:
        """The argument counts only outside any module's eager call."""
        return _is_final(gradients_are_off) if self._outermost is None else self._lacks_gradients


def _is_final(gradients_are_off: bool) -> bool:
    """A reentrant checkpoint runs without gradients first, and with them later."""
    return gradients_are_off and not in_custom_function()


class _Traced:
    """What is open at this point of the code that Dynamo traces. Reading it adds no guard."""

    def __init__(self) -> None:
        self.pauses: list[int] = []
        self.calls: list[bool] = []  # whether each began with gradients


_traces: weakref.WeakKeyDictionary[Any, _Traced] = weakref.WeakKeyDictionary()


def _traced() -> _Traced:
    return _traces.setdefault(current_trace() or _Traced, _Traced())


@run_when_traced
def begin_traced_pause(number: int) -> bool:
    _traced().pauses.append(number)
    return True


@run_when_traced
def end_traced_pause() -> int:
    return _traced().pauses.pop()


@run_when_traced
def in_traced_pause(number: int | None = None) -> bool:
    return bool(_traced().pauses) if number is None else number in _traced().pauses


@run_when_traced
def _begin_traced_call(has_gradients: bool) -> bool:
    _traced().calls.append(has_gradients)
    return True


@run_when_traced
def _end_traced_call() -> bool:
    return bool(_traced().calls) and _traced().calls.pop()


@run_when_traced
def traced_pass_has_gradients(has_them_now: bool) -> bool:
    return next(iter(_traced().calls), has_them_now)


never_a_compiled_frame(GradPasses.begin, GradPasses.end)
