"""The kernel in torch operations, for devices without a native one. It never waits for the device.

So there is no `bincount`, boolean indexing or branch on a value here. Each operation is a launch,
so they are kept few: see OPERATIONS.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..notices import notify
from . import _native, rows
from .binning import Binning
from .classes import Classes, classes_on
from .rows import CHANNEL_OFFSETS, OFFSETS
from .torch_private import unobserved

OPERATIONS = 50
"""About this many launch something for each piece of a tensor: a few more without float64."""

# A tensor is read in pieces, which bounds the temporaries. On the CPU they should stay in the
# cache; elsewhere the launches cost more.
PIECE, _CPU_PIECE = 1 << 24, 1 << 20
_LANES = 256  # copies of each counter, so that a GPU's threads seldom add to the same one
_WIDE = (torch.float64, torch.int32, torch.uint32, torch.int64, torch.uint64)
_MOMENTS = slice(OFFSETS["mean"], OFFSETS["max"] + 1)  # mean, deviation, min, max


def announce(what: str, reason: str) -> None:
    notify(
        f"{what} uses the fallback in torch operations: {reason}. The numbers stay exact, but a "
        f"tensor costs about {OPERATIONS} operations and a dozen passes over its memory in place "
        "of one, with some 250 MiB of temporaries at most. To spend less, raise `every` or watch "
        "fewer modules; `layerscope bench` measures the cost"
    )


def prepare(device: torch.device, binning: Binning) -> None:
    """Copies the tables to the device now, since that cannot be done during a graph's capture."""
    for float64 in {False, rows.moment_dtype(device) == torch.float64}:
        if _native.range_is_usable(*binning, float64):
            classes_on(device, binning, float64)


def accumulate(
    x: Tensor, row: Tensor, binning: Binning, loss_scale: Tensor | None, enabled: Tensor | None
) -> None:
    real = rows.moment_dtype(x.device)
    classes = classes_on(x.device, binning, x.dtype == torch.float64)
    with unobserved():
        moments = row.view(real).view(len(row), -1)[_MOMENTS, 0]
        for piece in _pieces(x.detach()):
            values = piece.to(real if x.dtype in _WIDE else torch.float32).reshape(-1)
            if loss_scale is not None:
                values = values * loss_scale.reciprocal()
            counts = _counts(values if x.dtype == torch.float64 else values.float(), classes, row)
            if enabled is not None:
                counts *= enabled != 0
            sizes = torch.stack([row[OFFSETS["finite"]], counts[OFFSETS["finite"]]]).to(real)
            _merge(moments, _moments(values, sizes[1], real), sizes)
            row += counts


def add_channels(x: Tensor, dim: int, totals: Tensor, stamp: Tensor) -> None:
    real = rows.moment_dtype(x.device)
    with unobserved():
        on = stamp > 0
        x = x.detach().movedim(dim, 0).unsqueeze(-1)
        longest = 1 + x.shape[1:].index(max(x.shape[1:]))
        for piece in x.chunk(2 * x.numel() // _piece_size(x) + 1, longest):
            values = piece.to(real).flatten(1)
            finite, nonzero = values.isfinite(), (values != 0).sum(1) * on
            column = {name: totals[:, offset] for name, offset in CHANNEL_OFFSETS.items()}
            column["count"] += on * values.shape[1]
            column["finite"] += finite.sum(1) * on
            column["nonzero"] += nonzero
            column["last_active"].copy_(column["last_active"].where(nonzero == 0, stamp))
            squares = totals.view(real).view(*totals.shape, -1)[:, CHANNEL_OFFSETS["squares"], 0]
            squares += values.where(finite & on, 0).square_().sum(1)


def own_range_histogram(x: Tensor, bins: int) -> Tensor:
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
        lo, hi = lo - margin, hi + margin
        indices = ((values - lo) * bins / (hi - lo)).nan_to_num(0).clamp(0, bins - 1).long()
        return counts.scatter_add_(0, indices, finite.long())


def _piece_size(x: Tensor) -> int:
    return _CPU_PIECE if x.is_cpu else PIECE


def _pieces(x: Tensor) -> Iterator[Tensor]:
    if x.numel() > _piece_size(x):
        count = math.ceil(x.numel() / _piece_size(x))
        for part in x.chunk(count, dim=x.shape.index(max(x.shape))):
            yield from _pieces(part)
    elif x.numel():
        yield x


def _counts(values: Tensor, classes: Classes, row: Tensor) -> Tensor:
    """A row with the counts filled in. `values` have the precision in which bins are found."""
    patterns = values.contiguous().view(classes.last_patterns.dtype)
    found = torch.bucketize(patterns, classes.last_patterns).view(-1, math.gcd(len(values), _LANES))
    tallies = found.new_zeros((len(classes.last_patterns), found.shape[1]), dtype=torch.int32)
    totals = tallies.scatter_add_(0, found, classes.one.expand_as(found)).sum(1)
    return torch.zeros_like(row).scatter_add_(0, classes.words, totals[classes.sources])


def _moments(values: Tensor, count: Tensor, real: torch.dtype) -> Tensor:
    """The mean, deviation, min and max of the finite values, of which there are `count`."""
    low = values.nan_to_num(math.inf, math.inf, math.inf).min()
    high = values.nan_to_num(-math.inf, -math.inf, -math.inf).max()
    offsets = values.to(real, copy=True).nan_to_num_(math.nan, math.nan, math.nan)
    if values.dtype != real:  # the square of any float32 fits in float64
        mean = offsets.nansum() / count
        deviation = (offsets.sub_(mean).square_().nansum() / count).sqrt_()
    else:  # in units of half the values' spread, no square overflows or vanishes
        center = torch.add(low / 2, high, alpha=0.5)
        unit = torch.maximum(high - center, center - low)
        offset = offsets.sub_(center).div_(unit).nansum() / count
        mean = torch.addcmul(center, offset, unit)
        deviation = (offsets.sub_(offset).square_().nansum() / count).sqrt_() * unit
    return torch.stack([mean, deviation, low, high])


def _merge(moments: Tensor, added: Tensor, sizes: Tensor) -> None:
    """Merges in place, as row.h does. `sizes` holds the numbers of finite values of both."""
    # An empty side takes the other's values, so that it changes no extreme.
    both = torch.stack([moments, added]).where(sizes.bool()[:, None], math.nan)
    means, deviations, lows, highs = both.unbind(1)
    low, high = torch.fmin(*lows), torch.fmax(*highs)
    weights = sizes / sizes.sum()
    mean = (weights * means).nansum().clamp_(low, high)
    roots = weights.sqrt_()
    # The weights go in before the means are subtracted, so that the difference is finite.
    spreads = torch.hypot(roots * deviations, roots * means - roots * mean).nan_to_num_(0)
    torch.nan_to_num(torch.stack([mean, torch.hypot(*spreads), low, high]), 0, out=moments)
