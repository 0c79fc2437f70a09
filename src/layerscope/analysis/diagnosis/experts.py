"""Attention that collapses onto single keys, and routers that collapse onto a few experts."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .evidence import Case, called, earliest, first_known, lasting_since, listed, median
from .findings import Finding

_REMEDY = "Normalize queries and keys, or lower the learning rate and lengthen its warm-up."
_COLLAPSED = 0.1  # nats


def attention(case: Case) -> Iterator[Finding]:
    """Pretrained models have large logits and sharp heads, so each is judged by its own start."""
    seen, limits = case.of("attention"), case.limits
    plain = np.flatnonzero([f"{name}[entropy]" in seen.columns for name in seen.names])
    if not len(plain):
        return
    paired = [seen.columns[f"{seen.names[column]}[entropy]"] for column in plain]
    known, count = seen.usable[:, plain], seen.table.count
    largest, entropy = seen.table.absmax[:, plain], seen.mean[:, paired]
    most = np.log(first_known(np.where(known, count[:, plain] / count[:, paired], np.nan)))
    start, start_entropy = first_known(largest), first_known(entropy)
    grown = (largest > limits.attention_logit) & (largest > 5 * start)
    collapsed = (entropy < _COLLAPSED) & (start_entropy > 5 * _COLLAPSED)
    onsets = lasting_since(grown | collapsed, known, limits.patience)
    if (onsets >= 0).any():
        at = earliest(onsets)
        recent = slice(-limits.patience if np.isfinite(limits.patience) else 0, None)
        now, sharp = (median(values[known[:, at], at][recent]) for values in (largest, entropy))
        what = "is collapsing" if sharp < start_entropy[at] / 4 else "has growing logits"
        message = (
            f"The attention of {seen.called(plain[at])} {what} since step "
            f"{seen.steps[onsets[at]]}: its largest logit went from {start[at]:.3g} to {now:.3g}, "
            f"and its entropy from {start_entropy[at]:.2g} to {sharp:.2g}. {_REMEDY}"
        )
        yield seen.finding(
            "attention", "warning", plain[at], onsets[at], message, plain[onsets >= 0]
        )
    elif (is_sharp := (start_entropy < 0.2 * most) & (most > 1)).mean() > 0.5 and not seen.steps[0]:
        at = int(is_sharp.argmax())
        message = (
            f"The attention of {seen.called(plain[at])} is collapsed from the first step: its "
            f"entropy is {start_entropy[at]:.2g} of a possible {most[at]:.2g}, with logits up to "
            f"{start[at]:.3g}. Check that they are divided by the square root of the head's width, "
            "and the size of the initial weights."
        )
        yield seen.finding("attention", "warning", plain[at], 0, message, plain[is_sharp])


def routing(case: Case) -> Iterator[Finding]:
    """Over the second half of the records, or the last 50."""
    seen, starving = case.of("routing"), {}
    for router, tokens in seen.history.tokens_per_expert.items():
        entries = np.flatnonzero(tokens.any(axis=1))
        if len(entries) < case.limits.patience:
            continue
        span = max(min(len(entries) // 2, 50), case.limits.patience)
        recent = tokens[entries[-span:]].sum(axis=0)
        is_starved = recent < case.limits.starved_share * recent.mean()
        if recent.mean() >= 30 and is_starved.mean() >= 0.5:
            shares = tokens[entries][:, is_starved].mean(axis=1) / tokens[entries].mean(axis=1)
            was_fed = np.flatnonzero(shares > 3 * case.limits.starved_share)
            onset = entries[min(was_fed[-1] + 1, len(entries) - 1) if len(was_fed) else 0]
            starving[router] = int(seen.steps[onset]), recent, is_starved
    if starving:
        router, *others = sorted(starving, key=lambda name: starving[name][0])
        step, recent, is_starved = starving[router]
        busy = np.flatnonzero(~is_starved)
        message = (
            f"{is_starved.sum()} of the {len(recent)} experts of {called(case.history, router)} "
            f"starve since step {step}: {recent[busy].sum() / recent.sum():.1%} of the tokens go "
            f"to the others ({listed([str(expert) for expert in busy])}). Check that a "
            "load-balancing loss is added to the loss, and that the router gets a gradient."
            f"{f' Also affected: {listed(others)}.' if others else ''}"
        )
        yield Finding("routing", "warning", router, "routing", step, message, tuple(others))
