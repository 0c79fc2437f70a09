"""Rows: the int64 words that kernels add to, and how they are read as a Summary."""

from __future__ import annotations

import numpy as np
import torch

from ..channels import Channels
from ..summary import FAULT_RANK, MAGNITUDE_SLOTS, MOMENTS, TALLIES, Array, Summary
from . import _native
from .binning import Binning
from .streams import streams_of

OFFSETS = _native.ROW_OFFSETS
CHANNEL_OFFSETS = _native.CHANNEL_OFFSETS
CHANNEL_WORDS = len(CHANNEL_OFFSETS)


def new_rows(shape: tuple[int, ...], binning: Binning, device: torch.device) -> torch.Tensor:
    return streams_of(device).zeros((*shape, _native.row_words(binning.bins)), torch.int64)


def moment_dtype(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64. There a moment fills the first half of its word."""
    return torch.float32 if device.type == "mps" else torch.float64


def as_reals(words: Array, dtype: torch.dtype) -> Array:
    if dtype == torch.float64:
        return words.view(np.float64)
    return words.view(np.float32)[..., ::2].astype(np.float64)


def read_rows(rows: Array, binning: Binning, moments: torch.dtype = torch.float64) -> Summary:
    """A view of rows on the host, with any leading axes."""
    reals = as_reals(rows, moments)
    fields = {name: reals[..., OFFSETS[name]] for name in MOMENTS}
    fields |= {name: rows[..., OFFSETS[name]] for name in TALLIES}
    fields[FAULT_RANK] = np.zeros(rows.shape[:-1], np.int32)
    for name, length in (("magnitudes", MAGNITUDE_SLOTS), ("hist", binning.bins)):
        fields[name] = rows[..., OFFSETS[name] : OFFSETS[name] + length]
    return Summary(fields, binning.range)


def read_totals(words: Array, real: torch.dtype = torch.float64) -> Channels:
    """A copy of channel totals that are on the host."""
    fields = {name: np.array(words[:, offset]) for name, offset in CHANNEL_OFFSETS.items()}
    fields["squares"] = as_reals(words, real)[:, CHANNEL_OFFSETS["squares"]].copy()
    fields["last_active"] -= 1
    return Channels(**fields)  # type: ignore[arg-type]


def holds_values(rows: Array) -> Array:
    """Which rows are not empty."""
    words = [OFFSETS[name] for name in ("finite", "nans", "pos_infs", "neg_infs")]
    return np.asarray(rows[..., words].any(axis=-1))


def move_rows(buffer: torch.Tensor, step: int, start: int, live: torch.Tensor, count: int) -> None:
    """Copies the first `count` live rows to buffer[step, start:], and empties them."""
    if live.is_cpu:
        row_bytes = 8 * live.shape[1]
        target = buffer.data_ptr() + (step * buffer.shape[1] + start) * row_bytes
        _native.move_rows(target, live.data_ptr(), count * row_bytes)
    else:
        buffer[step, start : start + count].copy_(live[:count])
        live[:count].zero_()
