"""Weights that change when they should not, or that differ where they should be equal."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...data.sites import shown
from ...data.summary import Array
from .evidence import Case, Evidence, listed, median
from .findings import Finding

_LEAST_CHANGE = 2e-3  # of a weight's RMS; the statistics are some hundred times more exact
_HABIT = 5  # changes


def changed_outside(case: Case) -> Iterator[Finding]:
    """A weight's mean moves by just its update's mean, and its RMS by at most its update's RMS."""
    for weights in case.of("weight").schedules:
        if len(weights.steps) < 2:
            continue
        rms = weights.rms
        factor = np.exp(abs(np.diff(np.log(rms), axis=0)))
        unexplained = _unexplained(case, weights)
        is_proven = unexplained > 1
        changed = is_proven | (np.isnan(unexplained) & _is_sudden(factor))
        # Clipping, renormalizing and averaging are habits, which change a little and often.
        is_large = changed & (factor > 1.3)
        is_habit = (changed.sum(axis=0) >= _HABIT) & (
            changed[:_HABIT].any(axis=0) | ~is_large.any(axis=0)
        )
        changed &= ~is_habit & (weights.steps[1:] >= case.since)[:, None]
        if not changed.any():
            continue
        entry = int(changed.any(axis=1).argmax())
        affected = np.flatnonzero(changed[entry])
        column = affected[np.nan_to_num(factor[entry, affected], posinf=1e300).argmax()]
        step, later = weights.steps[entry + 1], int(changed[entry + 1 :, column].sum())
        what, values = ("RMS", rms) if factor[entry, column] > 1.05 else ("mean", weights.mean)
        how = "outside the optimizer" if is_proven[entry, column] else "far more than ever before"
        advice = "Look for code that writes to it then: a load, an initialization or a .data."
        if step in case.history.about.get("resumed_at", ()):
            advice = "The run resumed there, so the checkpoint likely did not restore it."
        elif not is_proven[entry, column]:
            advice += case.to_record("update")
        again = f", and again at {later} later steps" if later else ""
        message = (
            f"{shown(weights.names[column])} changed {how} at step {step}{again}: its {what} went "
            f"from {values[entry, column]:.3g} to {values[entry + 1, column]:.3g}. {advice}"
        )
        yield weights.finding("weight_change", "warning", column, entry + 1, message, affected)


def _unexplained(case: Case, weights: Evidence) -> Array:
    """Each change that the update does not account for, in units of the least that counts.

    It is NaN where a step or the update was not recorded.
    """
    updates = case.of("update")
    found = np.full((len(weights.steps) - 1, len(weights.names)), np.nan)
    names = [name for name in weights.names if name in updates.columns]
    own, theirs = ([seen.columns[name] for name in names] for seen in (weights, updates))
    mean, rms = (updates.at(weights.steps[1:], v[:, theirs]) for v in (updates.mean, updates.rms))
    size = weights.rms[:, own]
    excess = np.maximum(
        abs(np.diff(weights.mean[:, own], axis=0) - mean), abs(np.diff(size, axis=0)) - rms
    )
    # An update is a difference that was rounded to the weight's own format.
    found[:, own] = excess / (_LEAST_CHANGE * np.maximum(size[1:], size[:-1]) + 0.01 * rms)
    is_next = (np.diff(weights.steps) == 1) & (weights.history.last_steps == weights.steps)[1:]
    return np.where(is_next[:, None], found, np.nan)


def _is_sudden(factor: Array) -> Array:
    """By the weight's own past: it doubles or halves, after at least five calm records."""
    sudden = np.zeros(factor.shape, bool)
    for entry, column in np.argwhere(factor > 2).tolist():
        past = np.log(factor[max(entry - 20, 0) : entry, column])
        is_calm = np.isfinite(past).sum() >= 5 and np.log(factor[entry, column]) > 50 * median(past)
        sudden[entry, column] = is_calm
    return sudden


def replica_drift(case: Case) -> Iterator[Finding]:
    """Plain tensors may also be shards. Replicas were equal once, or began almost so."""
    history = case.history
    drift = {name: one for name, one in history.drift.items() if (name, "weight") in history}
    # The extremes of independent shards differ by a good part of their RMS.
    first_gaps = np.array([one.first_gap for name, one in drift.items() if case.is_matrix(name)])
    are_replicas = history.about.get("data_parallel") or median(first_gaps) < 0.02
    apart = sorted(
        (one.step, history.columns[name, "weight"], name)
        for name, one in drift.items()
        if (one.was_equal or are_replicas) and one.step <= history.last_steps[-1]
    )
    if apart:
        name, *others = (name for *_, name in apart)
        found = drift[name]
        every = len(apart) == len(case.of("weight").names)
        advice = (
            "All weights differ, so check that the passes go through the DDP wrapper and not "
            "its .module, that no_sync() ends before each step, and that all ranks start alike."
            if every
            else "Check that its gradient is reduced among them, and that nothing clips, skips or "
            "changes it on some ranks only."
        )
        message = (
            f"The replicas of {shown(name)} drift apart from step {found.step} on: rank "
            f"{found.rank} differs from another by up to {found.largest_gap:.2g} of its RMS. "
            f"{advice}{f' Also affected: {listed(others)}.' if others else ''}"
        )
        yield Finding(
            "replica_drift", "error", name, "weight", found.step, message, (*others,), found.rank
        )
