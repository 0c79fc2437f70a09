"""Faults of the training loop: gradients that pile up, and what a resume has lost."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...data.sites import shown
from ...data.summary import Array
from .evidence import Case, Evidence, median
from .findings import Finding

_LEAST_STEPS = 12
_SQUARES = ("[exp_avg_sq]", "[square_avg]", "[sum]")


def stale_gradients(case: Case) -> Iterator[Finding]:
    """A bias's gradient adds up to what its layer's output gradient does, in the same step.

    If instead its change from the last step does, the old gradient is still in it.
    """
    own, outputs = case.of("weight_gradient"), case.of("gradient")
    if len(own.steps) < _LEAST_STEPS:
        return
    is_next = np.r_[False, np.diff(own.steps) == 1]
    votes: dict[int, bool] = {}
    for column, name in enumerate(own.names):
        layer, _, key = name.rpartition(".")
        if key == "bias" and layer in outputs.columns:
            at = outputs.columns[layer]
            fresh, size = (outputs.at(own.steps, v[:, at]) for v in (outputs.mean, outputs.rms))
            whole = own.mean[:, column]
            change = np.where(is_next, np.diff(whole, prepend=np.nan), np.nan)
            if median(abs(fresh) / size) > 1e-4:  # under a softmax or a norm, the sum is rounding
                piles = _correlation(change, fresh) > max(0.85, _correlation(whole, fresh) + 0.1)
                votes[column] = piles
    stale = [column for column, piles in votes.items() if piles]
    if not votes:
        stale = _steadily_growing(case, own, outputs) if is_next[1:].all() else []
    if len(stale) > len(votes) / 2:
        column, rms = stale[0], own.rms[:, stale[0]]
        message = (
            f"Gradients are not zeroed between steps: that of {shown(own.names[column])} still "
            f"holds the last step's, and its RMS went from {rms[0]:.2g} to as much as "
            f"{np.nanmax(rms):.2g}. Call optimizer.zero_grad() after each optimizer step."
        )
        yield own.finding("stale_gradients", "warning", column, 0, message, stale)


def _steadily_growing(case: Case, own: Evidence, outputs: Evidence) -> list[int]:
    """With no bias to go by: a running sum outgrows its terms, and changes ever more slowly."""
    matrices = [column for column, name in enumerate(own.names) if case.is_matrix(name)]
    stale = []
    for column in matrices:
        rms, mean = own.rms[:, column], own.mean[:, column]
        growth = median(rms[8:12]) / rms[0]
        if (at := outputs.columns.get(own.names[column].rpartition(".")[0])) is not None:
            fresh = outputs.at(own.steps, outputs.rms[:, at])
            growth /= median(fresh[8:12]) / fresh[0]
        rises_at_once = (np.diff(rms[:4]) > 0.1 * rms[0]).all()
        if growth > 2.5 and rises_at_once and _correlation(mean[1:], mean[:-1]) > 0.7:
            stale.append(column)
    return stale if len(stale) > len(matrices) / 2 else []


def _correlation(a: Array, b: Array) -> float:
    known = np.isfinite(a) & np.isfinite(b)
    if known.sum() < _LEAST_STEPS - 2:
        return np.nan
    a, b = a[known] - a[known].mean(), b[known] - b[known].mean()
    return float((a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum()))


def lost_state(case: Case) -> Iterator[Finding]:
    """A running mean of squares cannot fall faster than its decay allows."""
    state, updates, about = case.of("optimizer_state"), case.of("update"), case.history.about
    resumes = about.get("resumed_at", ())
    advice = (
        "Save optimizer.state_dict() in the checkpoint, and load it after making the optimizer."
    )
    columns = np.flatnonzero([name.endswith(_SQUARES) for name in state.names])
    if len(columns) and len(state.steps) > 1:
        groups = [group for one in about.get("optimizers", ()) for group in one["groups"]]
        decay = min((g.get("betas", [g.get("alpha", 0.9)])[-1] for g in groups), default=0.9)
        ratio = state.mean[1:, columns] / state.mean[:-1, columns]
        is_single = (state.steps == state.history.last_steps)[1:] & (
            state.steps == state.history.last_steps
        )[:-1]
        fell = (ratio < 0.7 * decay ** np.diff(state.steps)[:, None]) & is_single[:, None]
        for entry in np.flatnonzero((fell.mean(axis=1) > 0.3) & (state.steps[1:] >= case.since))[
            :1
        ]:
            affected, step = columns[fell[entry]], state.steps[entry + 1]
            before, after = state.mean[entry : entry + 2, affected[0]]
            resumed = any(state.steps[entry] < at <= step for at in resumes)
            message = (
                f"The optimizer's state was reset {'at the resume before' if resumed else 'by'} "
                f"step {step}: the mean of {state.names[affected[0]]} fell from {before:.2g} to "
                f"{after:.2g}, faster than it can decay. {advice}"
            )
            yield state.finding("resume", "warning", affected[0], entry + 1, message, affected)
        return
    for entry in np.flatnonzero(
        np.isin(updates.steps, resumes) & (updates.steps >= case.since)
    ).tolist():
        past = updates.rms[max(entry - 5, 0) : entry]
        factors = updates.rms[entry] / median(past)
        if len(past) >= 3 and not 0.4 < (factor := float(median(factors))) < 2 and factor > 0:
            message = (
                f"At the resume in step {updates.steps[entry]}, updates became {factor:.2g} times "
                f"their earlier size, so the optimizer's state was likely lost. {advice}"
                f"{case.to_record('optimizer_state')}"
            )
            yield updates.finding("resume", "warning", 0, entry, message)


def rate_jumps(case: Case) -> Iterator[Finding]:
    steps, rates = case.scalar("lr")
    if len(rates) < 3:
        return
    change = abs(np.diff(np.log(rates)))
    for at in np.searchsorted(steps, case.history.about.get("resumed_at", ())):
        if (
            2 <= at < len(steps)
            and steps[at] >= case.since
            and change[at - 1] > max(np.log(1.2), 3 * change[at - 2])
        ):
            message = (
                f"The learning rate jumped from {rates[at - 1]:.3g} to {rates[at]:.3g} at the "
                f"resume in step {steps[at]}. Unless that is meant, the scheduler began anew: "
                "save its state_dict() in the checkpoint, and load it."
            )
            yield Finding("resume", "warning", "lr", "scalar", int(steps[at]), message)
    # A warm-up rises step by step, and a restart goes no higher than the rate has been.
    peak = np.maximum.accumulate(rates)
    leaps = (rates[1:] > 20 * peak[:-1]) & (peak[:-1] > 0) & (np.arange(len(change)) >= 5)
    for at in np.flatnonzero(leaps & (steps[1:] >= case.since))[:1] + 1:
        message = (
            f"The learning rate leapt from {rates[at - 1]:.3g} to {rates[at]:.3g} at step "
            f"{steps[at]}, far above all earlier ones. Check the scheduler."
        )
        yield Finding("learning_rate", "warning", "lr", "scalar", int(steps[at]), message)
