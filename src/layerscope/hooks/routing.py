"""The experts that a router chooses: the last `topk` in its call, or else the last `argmax`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..data.routing import path_of
from ..data.summary import LOWEST_MAGNITUDE, MAGNITUDE_SLOTS
from .inside import InnerTap, Measured, Seen, names_in_forward

_MOST_EXPERTS = 4096
_WORDS = re.compile("rout|gat(e|ing)|moe|expert|switch|mixture", re.IGNORECASE)
_TOP_K = torch.topk, Tensor.topk
_TOP_ONE = torch.argmax, Tensor.argmax, torch.max, Tensor.max


def candidates(modules: Mapping[str, nn.Module]) -> list[str]:
    """Those that choose something, and whose name, class or children speak of experts."""

    def words(name: str, module: nn.Module) -> str:
        children = (key for key, _ in module.named_children())
        return " ".join([name.rpartition(".")[2], type(module).__name__, *children])

    return [
        name
        for name, module in modules.items()
        if _WORDS.search(words(name, module))
        and not names_in_forward(module).isdisjoint(("topk", "argmax", "max"))
    ]


class RoutingTap(InnerTap):
    kind = "routing"
    functions = (*_TOP_K, *_TOP_ONE)

    def on_call(self, seen: Seen, kept: Any) -> Any:
        function, args, kwargs, result = seen
        is_top_k = function in _TOP_K
        position = 2 if is_top_k else 1
        dim = (
            args[position] if len(args) > position else kwargs.get("dim", -1 if is_top_k else None)
        )
        if not isinstance(dim, int) or (kept is not None and kept[2] and not is_top_k):
            return kept
        scores = args[0] if args else kwargs["input"]
        if kept is not None and dim not in (-1, scores.ndim - 1):  # a capacity chooses tokens
            return kept
        experts = scores.shape[dim]
        chosen = result if isinstance(result, Tensor) else result[1]
        return (chosen, experts, is_top_k) if experts <= _MOST_EXPERTS else kept

    def on_leaving(self, kept: Any) -> None:
        self._record(_counted, kept[0], int(kept[1]))


def _counted(chosen: Tensor, experts: int) -> Measured:
    """`bincount` would wait for the device. data/routing.py explains the powers of two."""
    chosen = chosen.flatten()
    tokens = chosen.new_zeros(experts).scatter_add(0, chosen, torch.ones_like(chosen))
    measured = [("", tokens.float())]
    for first in range(0, experts, MAGNITUDE_SLOTS):
        slots, stop = chosen - first, min(first + MAGNITUDE_SLOTS, experts)
        powers = 1.5 * torch.exp2(slots.float() + LOWEST_MAGNITUDE)  # the middle of each slot
        is_own = (slots >= 0) & (slots < MAGNITUDE_SLOTS)
        measured.append((path_of(first, stop), torch.where(is_own, powers, 0)))
    return measured
