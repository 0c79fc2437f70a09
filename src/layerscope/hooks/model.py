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

from ..data.sites import FROZEN, INNER_KINDS, MODULE_KINDS, PARAMETER_KINDS, Site, shown
from ..kernels.torch_private import (
    never_a_compiled_frame,
    own_buffers,
    own_children,
    own_parameters,
)
from ..notices import first_line, notify
from . import attention, compiled, routing
from .attaching import add_hook
from .inside import InnerTap, innermost
from .intervals import Every, checked_intervals
from .listener import Listener
from .optimizers import Optimizers
from .parameters import ParameterTap
from .passes import GradPasses
from .selection import (
    Choice,
    Selector,
    is_default,
    is_leaf,
    named_modules,
    named_parameters,
    parameter_holders,
    unwrapped,
)
from .survey import Describe, Survey
from .taps import InputTap, OutputTap, Surroundings

_INNER = {
    "attention": (attention.candidates, attention.AttentionTap),
    "routing": (routing.candidates, routing.RoutingTap),
}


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
        self._choice = Choice(modules, is_default if selector is None else selector)
        self.intervals = checked_intervals(every, modules)
        self.model = unwrapped(model)
        self._passes = GradPasses(self.model) if only_with_grad else None
        self.handles: dict[object, Any] = {}
        """Of all hooks. Neither this dict nor what it holds keeps the model alive."""
        self._is_default_choice = selector is None
        self._module_kinds = [kind for kind in kinds if kind in MODULE_KINDS]
        self._parameter_kinds = [kind for kind in kinds if kind in PARAMETER_KINDS]
        self._inner_kinds = [kind for kind in kinds if kind in INNER_KINDS]
        self._inner_hooked: dict[Site, nn.Module] = {}
        self._optimizers = Optimizers()
        self._hooked: dict[str, tuple[nn.Module, list[int]]] = {}  # with the intervals
        self._enclosing: dict[str, nn.Module] = {}
        self._has_followed = False  # in this step
        self._scripted: set[str] = set()
        self._parameter_tap: ParameterTap | None = None
        self._scan()
        if not (self.watched.sites or self._module_kinds or self._parameters):
            if self._inner_kinds:
                lacking = "module that attends or routes; name it in modules"
            else:
                lacking = "buffers" if kinds == ("buffer",) else "parameters"
            raise ValueError(
                f"{', '.join(kinds)} has no site, since the chosen modules have no {lacking}"
            )

    def attach(
        self,
        listener: Listener,
        optimizers: Sequence[Optimizer],
        has_scaler: bool,
        on_change: Callable[[Watched, Mapping[str, nn.Module]], None],
        describe: Describe,
    ) -> None:
        """`on_change` gets what is watched and all modules, now and after each change."""
        self._listener, self._on_change = listener, on_change
        self._survey = Survey(self.model, self._optimizers, describe)
        self.surroundings = Surroundings(listener, self.model, self._passes, self._survey.flow)
        compiled.prepare()
        self._hook_modules()
        if self._module_kinds and not isinstance(self.model, torch.jit.ScriptModule):
            self.handles["model"] = add_hook(self.model, self._before_pass, before=True)
        if self._parameter_kinds:
            self._parameter_tap = ParameterTap(
                listener,
                self.model,
                self._parameter_kinds,
                self._current_parameters,
                self._current_buffers,
                has_scaler,
            )
        self.follow_optimizers(optimizers)

    def follow_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """They take the place of those that were followed so far."""
        for key in list(self.handles):
            if isinstance(key, tuple) and key[0] in ("rates", "parameters"):
                self.handles.pop(key).remove()
        if optimizers or self._parameter_kinds:
            self._keep("rates", self._optimizers.attach(optimizers))
        if self._parameter_tap:
            self._keep("parameters", self._parameter_tap.attach(optimizers))

    def describe(self) -> None:
        self._survey.describe()

    def watches(self, site: Site) -> bool:
        return site.name in self._chosen and site.kind in self._module_kinds

    def end_step(self, step: int, is_repeat: bool) -> dict[str, float | Tensor]:
        """Hands over what is recorded once in a step. A repeat replaces an interrupted attempt."""
        if self._parameter_tap:
            if is_repeat:
                self._parameter_tap.undo_end_step()
            self._parameter_tap.end_step()
        elif self._listener.any_gate.on and not self._has_followed:
            self._follow()  # a compiled model, or one that is never called whole, has not done it
        self._survey.end_step(step)
        return self._optimizers.rates()

    def begin_step(self) -> None:
        self._has_followed = False
        self._optimizers.begin_step()
        if self._passes:
            self._passes.forget()
        if self._parameter_tap:
            self._parameter_tap.begin_step()

    def _before_pass(self, module: nn.Module, args: Any) -> None:
        if not is_compiling() and self._listener.any_gate.on:
            self._has_followed = True
            self._follow()
            self._survey.before_pass()

    def _current_buffers(self) -> dict[str, Tensor]:
        """A module may replace its buffers at each step, so they are looked up anew."""
        return {
            f"{prefix}.{key}".lstrip("."): buffer
            for prefix, buffers in self._buffers.items()
            for key, buffer in buffers.items()
            if buffer is not None
            and buffer.is_floating_point()
            and not nn.parameter.is_lazy(buffer)
        }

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
        kinds = [k for k in self._parameter_kinds if k not in ("optimizer_state", "buffer")]
        sites += [Site(name, kind) for name in self._parameters for kind in kinds]
        sites += [*self._scan_buffers(chosen), *self._scan_inner(chosen)]
        typed = [*chosen, *(site.name for site in self._inner)]
        types = {name: type(self._modules[name]).__name__ for name in typed}
        for name, parameter in self._parameters.items():
            types[name] = "Parameter" if parameter.requires_grad else FROZEN
        self.watched = Watched(tuple(sites), types)

    def _scan_buffers(self, chosen: Mapping[str, nn.Module]) -> list[Site]:
        self._buffers: dict[str, Mapping[str, Tensor | None]] = {}
        if "buffer" in self._parameter_kinds:
            roots = [self.model] if self._is_default_choice else chosen.values()
            within = {id(module) for root in roots for module in root.modules()}
            self._buffers = {n: own_buffers(m) for n, m in self._modules.items() if id(m) in within}
        return [Site(name, "buffer") for name in self._current_buffers()]

    def _scan_inner(self, chosen: Mapping[str, nn.Module]) -> list[Site]:
        eager = {
            n: m for n, m in self._modules.items() if not isinstance(m, torch.jit.ScriptModule)
        }
        within = None if self._is_default_choice else chosen
        # A choice that serves other kinds too does not say that its modules attend or route.
        is_meant = len(self._inner_kinds) == 1 and not self._module_kinds + self._parameter_kinds
        self._inner = {
            Site(name, kind): eager[name]
            for kind in self._inner_kinds
            for name in innermost(_INNER[kind][0](eager), within)
            or [name for name in within or () if is_meant and name in eager]
        }
        return list(self._inner)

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
        self._hook_inner()
        if self._passes:
            self._hook_passes(self._passes)
        self._optimizers.model_parameters = set(map(id, self.model.parameters()))
        self._survey.learn(self._modules)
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

    def _hook_inner(self) -> None:
        for site, module in list(self._inner_hooked.items()):
            if self._inner.get(site) is not module:
                self._remove(*((site, number) for number in range(3)))
                del self._inner_hooked[site]
        for site, module in self._inner.items():
            if site not in self._inner_hooked:
                tap: InnerTap = _INNER[site.kind][1](self.surroundings, site.name)
                self._keep(site, tap.attach(module))
                self._inner_hooked[site] = module

    def _keep(self, owner: object, handles: Sequence[Any]) -> None:
        self.handles.update({(owner, number): handle for number, handle in enumerate(handles)})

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
