"""Which modules a selector means, and what they are called."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..kernels.torch_private import WRAPPER_ATTRIBUTES
from ..sites import matching, suggestion

_One: TypeAlias = str | type | nn.Module | Callable[[str, nn.Module], bool]
Selector: TypeAlias = _One | Iterable[_One] | None


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers for compiling, data parallelism or checkpointing."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    for name, child in module.named_children():
        if name in WRAPPER_ATTRIBUTES:
            return unwrapped(child)
    return module


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Like `model.named_modules()`, without wrappers. A shared module keeps its first name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    found: dict[str, nn.Module] = {}
    seen: set[int] = set()

    def visit(name: str, module: nn.Module) -> None:
        module = unwrapped(module)
        if id(module) not in seen:
            seen.add(id(module))
            found[name] = module
            for key, child in _layers_of(module):
                visit(f"{name}.{key}" if name else key, child)

    visit("", model)
    return found


def is_leaf(module: nn.Module) -> bool:
    return not _layers_of(module)


def _layers_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The children, less those that compute a weight, as weight_norm's do."""
    hidden = "parametrizations" if parametrize.is_parametrized(module) else None
    return [(name, child) for name, child in module.named_children() if name != hidden]


def select(model: nn.Module, selector: Selector) -> dict[str, nn.Module]:
    """The chosen modules by name, in the model's order. None chooses the leaves."""
    modules = named_modules(model)
    if selector is None:
        return {name: module for name, module in modules.items() if is_leaf(module)}
    chosen = set(_chosen_names(modules, selector))
    return {name: module for name, module in modules.items() if name in chosen}


def _chosen_names(modules: dict[str, nn.Module], selector: Selector) -> list[str]:
    if isinstance(selector, str):
        names = matching(modules, selector)
        complaint = (
            "" if names else f"no module matches {selector!r}; {suggestion(selector, modules)}"
        )
    elif isinstance(selector, type):
        names = [name for name, module in modules.items() if isinstance(module, selector)]
        classes = (type(module).__name__ for module in modules.values())
        complaint = f"no module is a {selector.__name__}; {suggestion(selector.__name__, classes)}"
    elif isinstance(selector, nn.Module) and not isinstance(selector, nn.ModuleList):
        inner = unwrapped(selector)
        names = [name for name, module in modules.items() if module is inner]
        complaint = f"the given {type(selector).__name__} is not part of the model"
    elif isinstance(selector, Iterable) and not isinstance(selector, Tensor):  # a ModuleList too
        names = [name for item in selector for name in _chosen_names(modules, item)]
        complaint = "the list of modules is empty; pass None for all leaves"
    elif callable(selector):
        names = [name for name, module in modules.items() if selector(name, module)]
        complaint = f"the selector function chose no module; {suggestion('', modules)}"
    else:
        raise TypeError(
            "modules takes a name, a glob, a class, a module, a (name, module) function or a list "
            f"of those, got {selector!r:.60}"
        )
    if not names:
        raise ValueError(complaint)
    return names


def parameter_places(
    model: nn.Module, selector: Iterable[nn.Module] | None
) -> dict[str, tuple[nn.Module, str]]:
    """Where each parameter of the chosen modules lives, by name. Tied ones keep the first name."""
    wanted = {
        id(p) for module in ([model] if selector is None else selector) for p in module.parameters()
    }
    places = {}
    for prefix, module in named_modules(model).items():
        holders = {prefix: module}
        if parametrize.is_parametrized(module):
            holders |= dict(
                module.get_submodule("parametrizations").named_modules(
                    prefix=f"{prefix}.parametrizations".lstrip(".")
                )
            )
        for path, holder in holders.items():
            for attribute, parameter in holder.named_parameters(recurse=False):
                if id(parameter) in wanted:
                    wanted.remove(id(parameter))
                    places[f"{path}.{attribute}".lstrip(".")] = holder, attribute
    return places
