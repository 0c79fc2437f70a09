"""Keeps hooks on the chosen parts of a model, also when layers or parameters are replaced."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer

from ..data.sites import FROZEN, MODULE_KINDS, PARAMETER_KINDS, Site, shown
from ..kernels.torch_private import never_a_compiled_frame, own_children, own_parameters
from ..notices import first_line, notify
from . import compiled
from .attaching import add_hook
from .intervals import Every, checked_intervals
from .listener import Listener
from .parameters import ParameterTap
from .passes import GradPasses
from .selection import (
    Choice,
    Selector,
    is_leaf,
    named_modules,
    named_parameters,
    parameter_holders,
    unwrapped,
)
from .taps import InputTap, OutputTap, Surroundings


class Watched(NamedTuple):
    sites: tuple[Site, ...]
    types: Mapping[str, str]
    """The class name of each chosen module and parameter."""


class ModelHooks:
    """Making one checks the selector. Nothing is attached before `attach`."""

    watched: Watched
    _is_attached: bool
    _children: list[Mapping[str, nn.Module]]
    _children_as_scanned: list[dict[str, nn.Module]]
    _slots: list[Mapping[str, Tensor | None]]
    _slots_as_scanned: list[object]

    def __init__(
        self,
        model: nn.Module,
        selector: Selector,
        kinds: Sequence[str],
        every: Every,
        only_with_grad: bool,
    ) -> None:
        modules = named_modules(model)
        self._choice = Choice(modules, selector)
        self.intervals = checked_intervals(every, modules)
        self.model = unwrapped(model)
        self._passes = GradPasses(self.model) if only_with_grad else None
        self.handles: dict[object, Any] = {}
        """Of all hooks. Neither this dict nor what it holds keeps the model alive."""
        self._is_default_choice = selector is None
        self._module_kinds = [kind for kind in kinds if kind in MODULE_KINDS]
        self._parameter_kinds = [kind for kind in kinds if kind in PARAMETER_KINDS]
        self._hooked: dict[str, tuple[nn.Module, list[int]]] = {}  # with the intervals
        self._enclosing: dict[str, nn.Module] = {}
        self._has_followed = False  # in this step
        self._scripted: set[str] = set()
        self._parameter_tap: ParameterTap | None = None
        self._scan()
        if not self.watched.sites and not self._module_kinds:
            raise ValueError(
                f"the chosen modules have no parameters, so {', '.join(kinds)} has no site"
            )

    def attach(
        self,
        listener: Listener,
        optimizers: Sequence[Optimizer],
        has_scaler: bool,
        on_change: Callable[[Watched, Mapping[str, nn.Module]], None],
    ) -> None:
        """`on_change` gets what is watched and all modules, now and after each change."""
        self._listener, self._on_change = listener, on_change
        self.surroundings = Surroundings(listener, self.model, self._passes)
        compiled.prepare()
        self._hook_modules()
        if self._module_kinds and not isinstance(self.model, torch.jit.ScriptModule):
            self.handles["model"] = add_hook(self.model, self._before_pass, before=True)
        if self._parameter_kinds:
            self._parameter_tap = ParameterTap(
                listener, self.model, self._parameter_kinds, self._current_parameters, has_scaler
            )
            self.handles.update(enumerate(self._parameter_tap.attach(optimizers)))

    def watches(self, site: Site) -> bool:
        return site.name in self._chosen and site.kind in self._module_kinds

    def end_step(self, is_repeat: bool) -> None:
        """Hands over what is recorded once in a step. A repeat replaces an interrupted attempt."""
        if self._parameter_tap:
            if is_repeat:
                self._parameter_tap.undo_end_step()
            self._parameter_tap.end_step()
        elif self._listener.any_gate.on and not self._has_followed:
            self._follow()  # a compiled model, or one that is never called whole, has not done it

    def begin_step(self) -> None:
        self._has_followed = False
        if self._passes:
            self._passes.forget()
        if self._parameter_tap:
            self._parameter_tap.begin_step()

    def _before_pass(self, module: nn.Module, args: Any) -> None:
        if not is_compiling() and self._listener.any_gate.on:
            self._has_followed = True
            self._follow()

    def _current_parameters(self) -> dict[str, Tensor]:
        self._follow(parameters_too=True)
        return {name: p for name, p in self._parameters.items() if not nn.parameter.is_lazy(p)}

    def _follow(self, parameters_too: bool = False) -> None:
        """The comparisons run in native code, at some 30 ns for each module."""
        is_same = self._is_attached and self._children == self._children_as_scanned
        if is_same and parameters_too:
            is_same = _identities(self._slots) == self._slots_as_scanned
        if is_same or not self.handles:
            return
        try:
            self._scan()
            self._hook_modules()
        except Exception as error:
            self._is_attached = True
            notify(f"the model has changed, and its hooks could not follow: {first_line(error)}")

    def _scan(self) -> None:
        self._is_attached = False
        eager = [m for m in self.model.modules() if not isinstance(m, torch.jit.ScriptModule)]
        self._children = [own_children(module) for module in eager]
        self._children_as_scanned = [dict(children) for children in self._children]
        self._slots = [slots for module in eager if (slots := own_parameters(module))]
        self._slots_as_scanned = _identities(self._slots)

        self._modules = named_modules(self.model)
        chosen = self._choice.among(self._modules)
        added = self.intervals.learn(self._modules, chosen, may_add=self._is_default_choice)
        chosen = {name: m for name, m in self._modules.items() if name in chosen or name in added}
        self._parameters: dict[str, Tensor] = {}
        if self._parameter_kinds:
            within = None if self._is_default_choice else chosen.values()
            self._parameters = named_parameters(parameter_holders(self._modules), within)
        self._chosen = self._without_scripted(chosen) if self._module_kinds else {}

        sites = [Site(name, kind) for name in self._chosen for kind in self._module_kinds]
        sites += [Site(name, kind) for name in self._parameters for kind in self._parameter_kinds]
        types = {name: type(module).__name__ for name, module in chosen.items()}
        for name, parameter in self._parameters.items():
            types[name] = "Parameter" if parameter.requires_grad else FROZEN
        self.watched = Watched(tuple(sites), types)

    def _without_scripted(self, chosen: dict[str, nn.Module]) -> dict[str, nn.Module]:
        scripted = [name for name, m in chosen.items() if isinstance(m, torch.jit.ScriptModule)]
        if new := [name for name in scripted if name not in self._scripted]:
            self._scripted.update(new)
            more = f" and {len(new) - 1} more" if len(new) > 1 else ""
            notify(f"skipping {shown(new[0])!r}{more}: a TorchScript module takes no hooks")
        return {name: m for name, m in chosen.items() if not isinstance(m, torch.jit.ScriptModule)}

    def _hook_modules(self) -> None:
        for name, (module, intervals) in list(self._hooked.items()):
            if self._chosen.get(name) is not module or self._intervals_of(name) != intervals:
                self._unhook(name)
        for name, module in self._chosen.items():
            if name not in self._hooked:
                self._unhook(name)  # an interrupt may have left one of its two hooks
                self._hook(name, module)
        if self._passes:
            self._hook_passes(self._passes)
        for site in self.watched.sites:
            self._listener.gate(site)
        self._on_change(self.watched, self._modules)
        self._is_attached = True

    def _hook(self, name: str, module: nn.Module) -> None:
        if "input" in self._module_kinds:
            before = InputTap(self.surroundings, name, module.forward)
            self.handles[name, "input"] = add_hook(module, before, before=True, with_kwargs=True)
        if self._module_kinds != ["input"]:
            after = OutputTap(self.surroundings, name, self._module_kinds)
            self.handles[name, "output"] = add_hook(module, after, with_kwargs=True)
        self._hooked[name] = module, self._intervals_of(name)

    def _intervals_of(self, name: str) -> list[int]:
        return [self.intervals.of(Site(name, kind)) for kind in self._module_kinds]

    def _hook_passes(self, passes: GradPasses) -> None:
        """A trainer may call any part of the model, so all that hold other modules get hooks."""
        for name, module in self._modules.items():
            takes_hooks = not (is_leaf(module) or isinstance(module, torch.jit.ScriptModule))
            if takes_hooks and self._enclosing.get(name) is not module:
                self._remove((name, "begin"), (name, "end"))
                begin = add_hook(module, passes.begin, before=True, prepend=True)
                self.handles[name, "begin"] = begin
                self.handles[name, "end"] = add_hook(module, passes.end, always_call=True)
                self._enclosing[name] = module

    def _unhook(self, name: str) -> None:
        self._remove((name, "input"), (name, "output"))
        self._hooked.pop(name, None)

    def _remove(self, *keys: object) -> None:
        for key in keys:
            if key in self.handles:
                self.handles[key].remove()
                del self.handles[key]


def _identities(slots: Collection[Mapping[str, Any]]) -> list[object]:
    """The names and the objects in them. Tensors themselves cannot be compared with `==`."""
    values = itertools.chain.from_iterable(map(operator.methodcaller("values"), slots))
    return [*itertools.chain.from_iterable(slots), *map(id, values)]


never_a_compiled_frame(ModelHooks._before_pass)
