"""From a tensor to its channels' running totals."""

from __future__ import annotations

import numpy as np
import torch

from ..channels import Channels
from ..summary import Array
from . import _native, dispatch, fallback, rows
from .gate import DTYPE_CODES
from .torch_private import raw_cuda_stream

OFFSETS = _native.CHANNEL_OFFSETS
WORDS = len(OFFSETS)


def add(x: torch.Tensor, dim: int, totals: torch.Tensor, stamp: torch.Tensor) -> None:
    """`totals` is int64, channels by WORDS. `stamp` is int32: 1 + the step, or 0 for off."""
    if not dispatch.is_native(x.device):
        return fallback.add_channels(x, dim, totals, OFFSETS, stamp)
    shape, strides, device = x.shape, x.stride(), x.get_device()
    _native.add_channels(
        x.data_ptr(),
        DTYPE_CODES[x.dtype],
        shape[:dim] + shape[dim + 1 :],
        strides[:dim] + strides[dim + 1 :],
        shape[dim],
        strides[dim],
        totals.data_ptr(),
        stamp.data_ptr(),
        torch.get_num_threads(),
        device,
        0 if device < 0 else raw_cuda_stream(device),
    )


def read_totals(words: Array, real: torch.dtype = torch.float64) -> Channels:
    fields = {name: np.array(words[:, offset]) for name, offset in OFFSETS.items()}
    fields["squares"] = rows.as_reals(words, real)[:, OFFSETS["squares"]].copy()
    fields["last_active"] -= 1
    return Channels(**fields)  # type: ignore[arg-type]
