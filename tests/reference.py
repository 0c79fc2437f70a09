"""What a summary must hold, worked out with NumPy alone: integer counts and float64 moments."""

import math

import numpy as np
import torch

COUNTS = ("count", "nans", "pos_infs", "neg_infs", "zeros", "below", "above", "hist", "magnitudes")


def expected(x, bins=40, bins_range=(-10, 10)):
    real = np.float64 if x.dtype == torch.float64 else np.float32
    values = x.detach().cpu().to(torch.float64).numpy().ravel()
    finite = values[np.isfinite(values)]
    rounded, lo, hi = finite.astype(real), real(bins_range[0]), real(bins_range[1])
    inside = rounded[(rounded >= lo) & (rounded < hi)]
    index = ((inside - lo) * real(bins) / (hi - lo)).astype(np.int64)
    hist = np.bincount(np.minimum(index, bins - 1), minlength=bins)
    hist[0] += (rounded < lo).sum()
    hist[-1] += (rounded >= hi).sum()
    slots = np.clip(np.frexp(finite[finite != 0])[1] - 1 + 44, 0, 63)

    # Scaling by a power of two is exact, and keeps float64's own extremes from overflowing.
    exponent = math.frexp(abs(finite).max())[1] if len(finite) else 0
    scaled = np.ldexp(finite, -exponent)
    constant = len(finite) and finite.min() == finite.max()
    return {
        "count": len(values),
        "nans": np.isnan(values).sum(),
        "pos_infs": (values == np.inf).sum(),
        "neg_infs": (values == -np.inf).sum(),
        "zeros": (values == 0).sum(),
        "below": (rounded < lo).sum(),
        "above": (rounded > hi).sum(),
        "hist": hist,
        "magnitudes": np.bincount(slots, minlength=64),
        "min": finite.min() if len(finite) else np.nan,
        "max": finite.max() if len(finite) else np.nan,
        "mean": finite[0]
        if constant
        else np.ldexp(scaled.mean(), exponent)
        if len(finite)
        else np.nan,
        "std": np.nan
        if len(finite) < 2
        else 0
        if constant
        else np.ldexp(scaled.std(ddof=1), exponent),
    }


def assert_summarizes(summary, x, bins=40, bins_range=(-10, 10), note=""):
    """`x` is a tensor, or a list of tensors that were merged."""
    if isinstance(x, list):
        x = torch.cat([part.detach().reshape(-1) for part in x])
    want = expected(x, bins, bins_range)
    for name in (*COUNTS, "min", "max"):
        np.testing.assert_array_equal(getattr(summary, name), want[name], err_msg=f"{name} {note}")
    tolerance = 1e-5 * np.nan_to_num(want["std"])
    for name in ("mean", "std"):
        np.testing.assert_allclose(
            getattr(summary, name), want[name], rtol=0, atol=tolerance, err_msg=f"{name} {note}"
        )


def assert_same_history(got, want):
    """Counts exactly, moments to rounding."""
    assert set(got) == set(want)
    np.testing.assert_array_equal(got.steps, want.steps)
    assert set(got.channels) == set(want.channels)
    for site, channels in want.channels.items():
        for name in ("count", "nonzero", "last_active", "rms"):
            np.testing.assert_allclose(
                getattr(got.channels[site], name),
                getattr(channels, name),
                err_msg=f"{site} channels",
            )
    for site, summary in want.items():
        for name in COUNTS:
            np.testing.assert_array_equal(
                getattr(got[site], name), getattr(summary, name), err_msg=f"{site} {name}"
            )
        for name in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(
                getattr(got[site], name),
                getattr(summary, name),
                rtol=1e-4,
                atol=1e-5 * np.nanmax(summary.rms),
                err_msg=f"{site} {name}",
            )


def assert_channels(channels, tensors, dim, note=""):
    rows = [x.detach().cpu().double().movedim(dim, 0) for x in tensors]
    values = np.concatenate([x.reshape(len(x), x.numel() // len(x)).numpy() for x in rows], axis=1)
    finite = np.isfinite(values)
    np.testing.assert_array_equal(channels.count, values.shape[1], err_msg=note)
    np.testing.assert_array_equal(channels.nonzero, (values != 0).sum(axis=1), err_msg=note)
    np.testing.assert_array_equal(
        channels.last_active >= 0, (values != 0).any(axis=1), err_msg=note
    )
    with np.errstate(invalid="ignore"):
        rms = np.sqrt((np.where(finite, values, 0) ** 2).sum(axis=1) / finite.sum(axis=1))
    np.testing.assert_allclose(channels.rms, rms, rtol=1e-6, err_msg=note)
