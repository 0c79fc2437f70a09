"""Sees the torch functions that a module calls, for what is neither its input nor its output."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ..data.sites import Site
from ..kernels.torch_private import (
    backward_pass_id,
    innermost_function_mode,
    is_exporting,
    is_jit_tracing,
    never_a_compiled_frame,
    unobserved,
)
from ..notices import first_line
from .attaching import add_hook
from .blocks import ancestors
from .taps import Surroundings, Tap

Measured = list[tuple[str, Tensor]]
"""Tensors to record, each with what its site adds to the module's name."""

Seen = tuple[Any, tuple[Any, ...], dict[str, Any], Any]
"""A function, its arguments and keywords, and its result."""


class InnerTap(Tap):
    """For the length of a module's call, a function mode shows it each call of `functions`."""

    kind: str
    functions: tuple[Any, ...]

    def __init__(self, around: Surroundings, name: str) -> None:
        gate = around.listener.gate(Site(name, self.kind))
        super().__init__(around, name, gate, gate.in_graphs)

    def attach(self, module: nn.Module) -> list[Any]:
        enter = add_hook(module, self.enter, before=True)
        return [enter, add_hook(module, self.leave, always_call=True), _LeftOpen()]

    def enter(self, module: Any, args: Any) -> None:
        if self._is_wanted():
            if not is_compiling() and self._own_mode() is not None:
                _LeftOpen().remove()
            Spy(self).__enter__()

    def leave(self, module: Any, args: Any, output: Any) -> None:
        mode = self._own_mode()
        if mode is not None:
            mode.__exit__(None, None, None)
            if mode.kept is not None:
                self.on_leaving(mode.kept)

    def on_call(self, seen: Seen, kept: Any) -> Any:
        """It returns what is to be kept until the module's next such call, or its end."""
        raise NotImplementedError

    def on_leaving(self, kept: Any) -> None:
        """By default all has been recorded by then."""

    def _own_mode(self) -> Spy | None:
        mode = innermost_function_mode()
        return mode if isinstance(mode, Spy) and mode.tap is self else None

    def _is_wanted(self) -> bool:
        if is_compiling():
            return self._is_in_graph() and not is_exporting()
        return self.gate.wanted() and backward_pass_id() == -1 and not is_jit_tracing()

    def _record(self, measure: Callable[..., Measured], *args: Any, **kwargs: Any) -> None:
        if is_compiling():
            for path, x in measure(*args, **kwargs):
                self._emit(x, path, self.kind)
            return
        try:
            with unobserved():
                measured = measure(*args, **kwargs)
        except Exception as error:
            return self._listener.skip(Site(self._name, self.kind), first_line(error))
        for path, x in measured:
            self._take(x, path, self.kind)

    def _site_name(self, path: str) -> str:
        return self._name + path


class Spy(TorchFunctionMode):
    def __init__(self, tap: InnerTap) -> None:
        self.tap = tap
        self.kept: Any = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function in self.tap.functions:
            self.kept = self.tap.on_call((function, args, kwargs, result), self.kept)
        return result


class _LeftOpen:
    """Ctrl-C leaves a call without running its hooks, and so with the mode still on."""

    def remove(self) -> None:
        while isinstance(mode := innermost_function_mode(), Spy):
            mode.__exit__(None, None, None)


def names_in_forward(module: nn.Module) -> set[str]:
    """The attributes and globals that its forward mentions, and the functions which that names."""
    forward = inspect.unwrap(type(module).forward)
    names = _names_in(forward)
    for name in list(names):
        named = inspect.getattr_static(type(module), name, None)
        names |= _names_in(named or getattr(forward, "__globals__", {}).get(name))
    return names


def _names_in(function: Any) -> set[str]:
    function = function.__func__ if isinstance(function, staticmethod) else function
    if not inspect.isfunction(function):
        return set()
    return set(getattr(inspect.unwrap(function), "__code__", function.__code__).co_names)


def innermost(candidates: Collection[str], chosen: Collection[str] | None) -> list[str]:
    """Those that hold no other one, and that lie within the chosen modules if there is a choice."""
    holders = {one for name in candidates for one in (*ancestors(name), "") if one != name}
    return [
        name
        for name in candidates
        if name not in holders
        and (chosen is None or any(one in chosen for one in (name, *ancestors(name), "")))
    ]


never_a_compiled_frame(InnerTap.enter, InnerTap.leave)
