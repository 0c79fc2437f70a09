"""The kernel in torch operations, for devices without a native one. It never waits for the device.

So there is no `bincount`, boolean indexing or branch on a value here.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from ..summary import LOWEST_MAGNITUDE, MAGNITUDE_SLOTS, MOMENTS
from . import rows
from .binning import Binning
from .rows import OFFSETS
from .torch_private import unobserved

_PIECE = 1 << 20  # elements at a time, which bounds the temporaries
_WIDE = (torch.float64, torch.int32, torch.uint32, torch.int64, torch.uint64)


def accumulate(
    x: torch.Tensor,
    row: torch.Tensor,
    binning: Binning,
    factor: torch.Tensor | None,
    enabled: torch.Tensor | None,
) -> None:
    real = rows.moment_dtype(x.device)
    with unobserved():
        for piece in _pieces(x.detach()):
            values = piece.to(real if x.dtype in _WIDE else torch.float32).reshape(-1)
            if factor is not None:
                values = values * factor
            counts = _counts(
                values, values if x.dtype == torch.float64 else values.float(), binning
            )
            if enabled is not None:
                counts *= enabled != 0
            _merge_moments(row, values.to(real), counts[OFFSETS["finite"]])
            row += counts


def add_channels(
    x: torch.Tensor, dim: int, totals: torch.Tensor, offsets: dict[str, int], stamp: torch.Tensor
) -> None:
    real = rows.moment_dtype(x.device)
    with unobserved():
        on = stamp > 0
        x = x.detach().movedim(dim, 0).unsqueeze(-1)
        longest = 1 + x.shape[1:].index(max(x.shape[1:]))
        for piece in x.chunk(x.numel() // _PIECE + 1, longest):
            values = piece.to(real).flatten(1)
            finite, nonzero = values.isfinite(), (values != 0).sum(1) * on
            column = {name: totals[:, offset] for name, offset in offsets.items()}
            column["count"] += on * values.shape[1]
            column["finite"] += finite.sum(1) * on
            column["nonzero"] += nonzero
            column["last_active"].copy_(column["last_active"].where(nonzero == 0, stamp))
            squares = totals.view(real).view(*totals.shape, -1)[:, offsets["squares"], 0]
            squares += values.where(finite & on, 0).square().sum(1)


def own_range_histogram(x: torch.Tensor, bins: int) -> torch.Tensor:
    """The counts of the finite values between their own extremes, as torch.histc takes them."""
    with unobserved():
        values = (
            x.detach().reshape(-1).to(torch.float64 if x.dtype == torch.float64 else torch.float32)
        )
        counts, finite = torch.zeros(bins, dtype=torch.int64, device=x.device), values.isfinite()
        if not x.numel():
            return counts
        lo, hi = values.where(finite, torch.inf).min(), values.where(finite, -torch.inf).max()
        margin = (lo == hi).to(values.dtype)
        indices = _bin_indices(values, bins, lo - margin, (hi + margin) - (lo - margin))
        return counts.scatter_add_(0, indices, finite.long())


def _bin_indices(
    values: torch.Tensor, bins: int, lo: torch.Tensor | float, width: torch.Tensor
) -> torch.Tensor:
    """torch.histc's rule, clamped. Division by a number would become a product with its inverse."""
    return ((values - lo) * bins / width).nan_to_num(0).clamp(0, bins - 1).long()


def _pieces(x: torch.Tensor) -> Iterator[torch.Tensor]:
    if x.numel() > _PIECE:
        for half in x.chunk(2, dim=x.shape.index(max(x.shape))):
            yield from _pieces(half)
    elif x.numel():
        yield x


def _counts(values: torch.Tensor, rounded: torch.Tensor, binning: Binning) -> torch.Tensor:
    """A row with the counts filled in. `rounded` has the precision in which bins are found."""
    counts = rows.new_rows((), binning, values.device)
    precision = np.float64 if rounded.dtype == torch.float64 else np.float32
    lo, hi = precision(binning.lo), precision(binning.hi)
    finite, zero = values.isfinite(), values == 0
    tallies = {
        "finite": finite,
        "nans": values.isnan(),
        "pos_infs": values == torch.inf,
        "neg_infs": values == -torch.inf,
        "zeros": zero,
        "below": finite & (rounded < float(lo)),
        "above": finite & (rounded > float(hi)),
    }
    for name, mask in tallies.items():
        counts[OFFSETS[name]].copy_(mask.sum())

    width = rounded.new_full((), float(hi - lo))
    bins = _bin_indices(rounded, binning.bins, float(lo), width)
    counts.scatter_add_(0, bins + OFFSETS["hist"], finite.long())
    if values.dtype == torch.float64:
        exponents = (values.view(torch.int64) >> 52 & 0x7FF) - 1023
    else:
        exponents = (values.view(torch.int32) >> 23 & 0xFF).long() - 127
    slots = (exponents - LOWEST_MAGNITUDE).clamp(0, MAGNITUDE_SLOTS - 1)
    counts.scatter_add_(0, slots + OFFSETS["magnitudes"], (finite & ~zero).long())
    return counts


def _merge_moments(row: torch.Tensor, values: torch.Tensor, added: torch.Tensor) -> None:
    """Merges the moments of the finite `values`, of which there are `added`, as row.h does."""
    finite = values.isfinite()
    low = values.where(finite, torch.inf).min()
    high = values.where(finite, -torch.inf).max()
    # In units of the largest offset from the midrange, no square overflows or vanishes.
    center = low / 2 + high / 2
    offsets = (values - center).where(finite, 0)
    unit = offsets.abs().max()
    offsets = offsets / unit.where(unit > 0, 1)
    offset = offsets.sum() / added
    deviation = ((offsets - offset).where(finite, 0).square().sum() / added).sqrt() * unit
    mean = center + offset * unit

    words = row.view(values.dtype).view(len(row), -1)[:, 0]
    old = {name: words[OFFSETS[name]].clone() for name in MOMENTS}
    had = row[OFFSETS["finite"]]
    p, q = (part.to(values.dtype) / (had + added) for part in (had, added))
    half_gap = mean / 2 - old["mean"] / 2
    within = torch.hypot(p.sqrt() * old["deviation"], q.sqrt() * deviation)
    merged = {
        "mean": (mean, old["mean"] + q * half_gap + q * half_gap),
        "deviation": (deviation, torch.hypot(within, 2 * (p * q).sqrt() * half_gap)),
        "min": (low, torch.minimum(low, old["min"])),
        "max": (high, torch.maximum(high, old["max"])),
    }
    for name, (alone, together) in merged.items():
        words[OFFSETS[name]].copy_(together.where(had > 0, alone).where(added > 0, old[name]))
