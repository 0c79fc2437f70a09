"""For information: what a narrower format would lose, and values far beyond the rest."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...data.summary import LOWEST_MAGNITUDE, share
from .evidence import Evidence
from .findings import Finding, Thresholds

# A value under 2^low rounds to zero, and one from 2^high on is past the largest.
_FORMATS = {"float16": (-25, 16), "float8_e4m3": (-10, 9), "float8_e5m2": (-17, 16)}
_MASSIVE = 100


def precision(seen: Evidence, limits: Thresholds) -> Iterator[Finding]:
    totals = seen.total.magnitudes
    for name in ("float16", "float8_e5m2" if seen.kind == "gradient" else "float8_e4m3"):
        low, high = (exponent - LOWEST_MAGNITUDE for exponent in _FORMATS[name])
        for fate, slots, least in (
            ("overflow", slice(high, None), 0),
            ("underflow to zero in", slice(low), limits.underflow_share),
        ):
            lost = share(totals[:, slots].sum(axis=1), totals.sum(axis=1))
            if (affected := np.flatnonzero(lost > least)).size:
                column = int(np.nanargmax(lost))
                entry = int(seen.table[:, column].magnitudes[:, slots].any(axis=1).argmax())
                remedy = (
                    "a loss scale or bfloat16"
                    if seen.kind == "gradient"
                    else "a scale for the tensor, or bfloat16"
                )
                message = (
                    f"{100 * lost[column]:.3g}% of the non-zero {seen.kind}s of "
                    f"{seen.called(column)} would {fate} {name}. That format would need {remedy}."
                )
                yield seen.finding("precision", "info", column, entry, message, affected)


def outliers(seen: Evidence, limits: Thresholds) -> Iterator[Finding]:
    below = seen.total.magnitudes.cumsum(axis=1)
    median = 2.0 ** ((below >= below[:, -1:] / 2).argmax(axis=1) + LOWEST_MAGNITUDE + 0.5)
    absmax = seen.table.absmax
    # In most steps, or it is a spike.
    is_massive = (absmax >= np.maximum(_MASSIVE, limits.outlier_factor * median)) & (
        absmax > 10 * seen.rms
    )
    if (affected := np.flatnonzero(is_massive.sum(axis=0) > seen.usable.sum(axis=0) / 2)).size:
        column = affected[0]
        message = (
            f"{seen.called(column)} has massive activations: up to "
            f"{np.nanmax(absmax[:, column]):.4g}, against a median size of about "
            f"{median[column]:.2g}. Healthy language models have them, but they matter for "
            "quantization."
        )
        yield seen.finding(
            "outliers", "info", column, int(is_massive[:, column].argmax()), message, affected
        )

    factors = {}
    for column, totals in enumerate(seen.channels):
        if totals is not None and len(alive := totals.rms[totals.rms > 0]) >= 8:
            factors[column] = int(np.nanargmax(totals.rms)), alive.max() / np.median(alive)
    if standing_out := [
        c for c, (_, factor) in factors.items() if factor >= limits.outlier_channel_factor
    ]:
        column = max(standing_out, key=lambda c: factors[c][1])
        channel, factor = factors[column]
        message = (
            f"Channel {channel} of {seen.called(column)} has {factor:.0f} times the RMS of the "
            "median channel. That matters for quantization."
        )
        yield seen.finding("outliers", "info", column, 0, message, standing_out)
