"""The numbers that come with a step, such as its loss."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..hooks.shards import is_dtensor
from ..kernels.torch_private import local_shard, unobserved

Scalar = float | Tensor


def checked_scalars(given: Mapping[str, Any]) -> dict[str, Scalar]:
    """None stands for a value that this step lacks."""
    checked: dict[str, Scalar] = {}
    for name, value in given.items():
        if isinstance(value, Tensor | np.ndarray) and (size := int(np.prod(value.shape))) != 1:
            raise ValueError(
                f"{name} must be one number, but has {size} in the shape {tuple(value.shape)}; "
                "pass its mean, or give the whole tensor to monitor.record"
            )
        if isinstance(value, Tensor):
            checked[name] = value
        elif isinstance(value, np.ndarray | np.bool_):
            checked[name] = float(value.item())
        elif isinstance(value, numbers.Real):
            checked[name] = float(value)
        elif value is not None:
            raise TypeError(
                f"{name} must be a number or a tensor of one element, got {type(value).__name__}"
            )
    return checked


def as_tensor(value: Scalar) -> Tensor:
    """Of a distributed tensor this rank's own value is taken, so that no collective is needed."""
    if isinstance(value, Tensor):
        return local_shard(value) if is_dtensor(value) else value
    with unobserved():
        return torch.from_numpy(np.array(value, np.float64))
