"""Quantiles from a summary's two histograms, with bounds that are certain to hold.

Each histogram limits how many values can lie below a threshold. If at most k do, the value at
position k of the sorted values is at least that threshold. Upper bounds are the same for -x.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .summary import LOWEST_MAGNITUDE, MAGNITUDE_SLOTS, Array, Summary, unclamped_hist

# The borders between magnitude slots. The two end slots are open.
_POWERS = 2.0 ** (LOWEST_MAGNITUDE + np.arange(1, MAGNITUDE_SLOTS))
# A bin is found in five float32 roundings, each of at most 2^-24 of the range's size.
_ROUNDING = 2.0**-20


class Quantile(NamedTuple):
    """The true quantile is at least `low` and at most `high`."""

    estimate: Array
    low: Array
    high: Array


def quantile(summary: Summary, q: float) -> Quantile:
    if not 0 <= q <= 1:
        raise ValueError(f"q must be a number from 0 to 1, got {q!r}")
    n, edges = summary.fields["finite"], summary.edges
    slack = _ROUNDING * (abs(edges[0]) + abs(edges[-1]))
    position = q * (n - 1)
    low = _least_value(summary, 1, np.floor(position), slack)
    high = -_least_value(summary, -1, n - 1 - np.ceil(position), slack)

    # The estimate takes rounding into account at zero alone, where whole tensors vanish in it.
    slacks = np.where(abs(edges) <= slack, slack, 0)
    knots = _thresholds(edges[slacks == 0])
    most = _most_below(summary, 1, knots, slacks)
    least = n[..., None] - _most_below(summary, -1, -knots[::-1], slacks[::-1])[..., ::-1]
    below, wanted = (most + least) / 2, (position + 0.5)[..., None]
    after = np.clip((below < wanted).sum(axis=-1, keepdims=True), 1, len(knots) - 1)
    first, second = (np.take_along_axis(below, at, -1)[..., 0] for at in (after - 1, after))
    start, stop = (
        np.clip(knots[at[..., 0]], summary.min, summary.max) for at in (after - 1, after)
    )
    part = np.clip((wanted[..., 0] - first) / np.maximum(second - first, 0.5), 0, 1)
    return Quantile(np.clip((1 - part) * start + part * stop, low, high), low, high)


def _least_value(summary: Summary, sign: int, position: Array, slack: float) -> Array:
    """A lower bound of the value at that position among the sorted values of sign * x."""
    knots = _thresholds(sign * summary.edges - slack)
    holds = _most_below(summary, sign, knots, slack) <= position[..., None]
    least, most = (summary.min, summary.max) if sign > 0 else (-summary.max, -summary.min)
    bound = np.clip(np.where(holds, knots, -np.inf).max(axis=-1), least, most)
    return np.where(position >= summary.fields["finite"] - 1, most, bound)[()]


def _thresholds(edges: Array) -> Array:
    return np.unique(np.r_[-np.inf, -_POWERS, 0, _POWERS, np.inf, edges])


def _most_below(summary: Summary, sign: int, knots: Array, slack: Array | float) -> Array:
    """For each of the ascending `knots`, at most how many values of sign * x are below it."""
    least = np.asarray(summary.min if sign > 0 else -summary.max)[..., None]
    below, above, zeros = (summary.fields[name][..., None] for name in ("below", "above", "zeros"))
    parts = np.concatenate([below, unclamped_hist(summary), above], axis=-1)
    before, edges = parts[..., ::sign].cumsum(axis=-1), sign * summary.edges[::sign] - slack

    def most_up_to(limits: Array) -> Array:
        return np.where(limits < least, 0, before[..., np.searchsorted(edges, limits, "right")])

    most = np.where(knots <= least, 0, before[..., np.searchsorted(edges, knots)])
    smaller = summary.magnitudes.cumsum(axis=-1)
    larger = smaller[..., -1:] - smaller[..., :-1]
    by_magnitude = (
        (-_POWERS, larger),
        (np.zeros(1), np.where(zeros, most_up_to(np.zeros(1)) - zeros, before[..., -1:])),
        (_POWERS, smaller[..., :-1] + zeros + most_up_to(-_POWERS)),
    )
    for limits, counts in by_magnitude:
        at = np.searchsorted(knots, limits)
        most[..., at] = np.minimum(most[..., at], counts)
    return np.minimum.accumulate(most[..., ::-1], axis=-1)[..., ::-1]
