"""Finds the tensors in what a module takes or returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch


def tensors_in(value: Any, path: str = "") -> list[tuple[str, torch.Tensor]]:
    """Each tensor with its path, such as `[1][0]`, `['logits']` or `.data`.

    Other objects, such as a key-value cache, are not entered.
    """
    if isinstance(value, torch.Tensor):
        return [(path, value)]
    return [found for step, item in children_of(value) for found in tensors_in(item, path + step)]


def floating_tensors_in(value: Any) -> list[tuple[str, torch.Tensor]]:
    """Complex ones too, so that they are skipped with a warning and not in silence."""
    return [(path, x) for path, x in tensors_in(value) if x.is_floating_point() or x.is_complex()]


def children_of(value: Any) -> list[tuple[str, Any]]:
    """What a container holds, each with its step of a path."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value, strict=True)]
    if isinstance(value, (tuple, list)):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if hasattr(type(value), "__dataclass_fields__"):
        return [(f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return []
