"""Finds a model's repeated blocks, whose outputs are its residual stream."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from torch import nn

from .selection import is_leaf

_NUMBERED = re.compile(r".*\d")
_HOLDERS = nn.ModuleList, nn.ModuleDict
_HANDFUL = range(3, 9)


def repeated_blocks(modules: Mapping[str, nn.Module]) -> list[str]:
    """The numbered modules with weights of which there are several of one class, in order.

    Of those that hold one another, the outer are the blocks if they are alike, as a transformer's
    are around their heads or experts. If they differ in size they are stages, as in a ResNet.
    """
    by_class: dict[object, list[str]] = defaultdict(list)
    for name, module in modules.items():
        is_layer = is_leaf(module) or isinstance(module, _HOLDERS)
        if _NUMBERED.fullmatch(name) and not is_layer and _has_weights(module):
            by_class[_class_of(module)].append(name)
    groups = [names for names in by_class.values() if len(names) > 1]

    # A Sequential inside a block, such as a convolution with its norm, is no block of its own.
    own_classes = [
        n for names in groups for n in names if not isinstance(modules[n], nn.Sequential)
    ]
    hold_blocks = {ancestor for name in own_classes for ancestor in ancestors(name)}
    found: set[str] = set()
    for names in groups:
        sizes = Counter(tuple(map(_shape, modules[name].parameters())) for name in names)
        are_alike = max(sizes.values()) > len(names) / 2
        is_list = type(modules[names[0]]) is nn.Sequential
        found.update(n for n in names if n not in hold_blocks or (are_alike and not is_list))
    return [name for name in modules if name in found and found.isdisjoint(ancestors(name))]


def trunk(modules: Mapping[str, nn.Module]) -> list[str]:
    """The outermost modules that together make up the model, if there are enough to choose from."""
    children: dict[str, list[str]] = defaultdict(list)
    for name in filter(None, modules):
        children[name.rpartition(".")[0]].append(name)

    def opened(name: str, must: bool) -> list[str]:
        module = modules[name]
        if must or isinstance(module, _HOLDERS) or type(module) is nn.Sequential:
            return [inner for child in children[name] for inner in opened(child, False)] or [name]
        return [name]

    names = [""]
    while len(names) < _HANDFUL.start and any(children[name] for name in names):
        names = [inner for name in names for inner in opened(name, True)]
    return [name for name in names if not isinstance(modules[name], _HOLDERS)]


def handful(names: list[str], modules: Mapping[str, nn.Module]) -> list[str]:
    """A few of them, evenly spaced and ending with the last. Those with weights are preferred."""
    weighty = [name for name in names if _has_weights(modules[name])]
    names = weighty if len(weighty) >= _HANDFUL.start else names
    count = min(max(len(names) // 8, _HANDFUL.start), _HANDFUL[-1], len(names))
    return [names[len(names) * part // count - 1] for part in range(1, count + 1)]


def ancestors(name: str) -> list[str]:
    """Nearest first, and without the root."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) - 1, 0, -1)]


def _class_of(module: nn.Module) -> object:
    if type(module) is nn.Sequential:
        return tuple(dict.fromkeys(type(child).__name__ for child in module))
    return type(module).__name__  # FSDP makes a new class for each module that it shards


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _shape(parameter: nn.Parameter) -> tuple[int, ...]:
    return () if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
