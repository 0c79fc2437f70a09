"""Where the first NaN or Inf arose."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

import numpy as np

from ...data.history import History
from ...data.sites import FORWARD_KINDS, shown
from ...data.summary import FAULT_RANK, Array
from .findings import Finding, Thresholds

# Given finite values, the backward of these does not give NaN, so it was made behind them.
_HARMLESS = re.compile(
    r"Linear|Conv.d|(Leaky)?ReLU6?|GELU|SiLU|Tanh|Sigmoid|Dropout.*|Identity|Flatten|.*Pool.d|"
    r"Embedding|(Layer|Group|RMS)Norm|BatchNorm.d"
)


def _new_negative_infinities(history: History) -> Array:
    """Entries by sites: the first -Inf of a forward site that had run without any."""
    table, is_forward = history.table, np.array([s.kind in FORWARD_KINDS for s in history])
    has = table.neg_infs > 0
    return has & (has.cumsum(axis=0) == 1) & ((table.count > 0).cumsum(axis=0) > 1) & is_forward


def harmless_so_far(history: History, limits: Thresholds) -> Iterator[Finding]:
    """A -Inf that led to no NaN. Within the first few records it is taken for a padding mask."""
    new = _new_negative_infinities(history) & (
        (history.table.count > 0).cumsum(axis=0) > limits.patience
    )
    if new.any():
        entry, column = np.argwhere(new)[0]
        name, kind = history.sites[column]
        also = (history.sites[other].name for other in np.flatnonzero(new[entry])[1:])
        message = (
            f"The {kind} of {shown(name)} first had -Inf {_when(history, entry)}, though no NaN "
            "followed. Unless that is a mask, look there for a log of 0 or an overflow."
        )
        yield Finding(
            "non_finite", "warning", name, kind, int(history.steps[entry]), message, tuple(also)
        )


def _when(history: History, entry: int) -> str:
    first, last = history.steps[entry], history.last_steps[entry]
    return f"at step {first}" if first == last else f"in steps {first} to {last}"


def _blind_spots(history: History, entry: int) -> str:
    """What this history lacks that could hide an earlier origin."""
    after, first = history.last_steps[entry - 1] + 1 if entry else 0, history.steps[entry]
    text = ""
    if after < first:
        text += f" It may have begun from step {after} on, which this history lacks."
    if not any(site.kind in FORWARD_KINDS for site in history):
        text += " This history has no activations, so it may come from the forward pass."
    return text


def first_non_finite(history: History, limits: Thresholds) -> tuple[Finding, int] | None:
    """The finding and its entry. In execution order, the first faulty site is the cause."""
    table, kinds = history.table, np.array([site.kind for site in history])
    is_forward = np.isin(kinds, FORWARD_KINDS)
    # -Inf in the forward pass is what a mask looks like.
    faulty = table.nans + table.pos_infs + table.neg_infs * ~is_forward > 0
    # An overflow that a GradScaler skips is no fault, unless it has skipped everything for long.
    stuck = np.logical_and.accumulate(history.skipped[::-1])[::-1]
    excused = history.skipped & ~(stuck & (stuck.sum() >= limits.skipped_steps))
    faulty &= ~excused[:, None] | is_forward | (kinds == "weight")
    if not faulty.any():
        return None
    entry = int(faulty.any(axis=1).argmax())
    # Unless it is new just before, as the logarithm of 0 or an overflow would be.
    new = _new_negative_infinities(history)
    earliest = max(entry - limits.patience, 0)
    if new[earliest : entry + 1].any():
        entry = earliest + int(new[earliest:].any(axis=1).argmax())
    faulty[entry] |= new[entry]
    column, *rest = np.flatnonzero(faulty[entry]).tolist()
    site, cell = history.sites[column], table[entry, column]

    first, rank = history.steps[entry], int(cell.fields[FAULT_RANK]) - 1
    when = _when(history, entry)
    if rank >= 0:
        when += f" on rank {rank}"
    counts = " and ".join(
        f"{n:,} {what}" for n, what in ((cell.nans, "NaN"), (cell.infs, "Inf")) if n
    )
    before = [
        s
        for s, n in zip(history.sites[:column], table.count[entry], strict=False)
        if n and s.kind == site.kind
    ]
    name, story = _story(
        history,
        site.name,
        site.kind,
        before[-1].name if before else None,
        f"{counts} among {cell.count:,} values",
    )
    also = tuple(
        dict.fromkeys(history.sites[c].name for c in rest if history.sites[c].name != name)
    )
    message = f"The first NaN or Inf arose {when}, {story}{_blind_spots(history, entry)}"
    if history.skipped[entry] and stuck[entry] and site.kind not in FORWARD_KINDS:
        message += f" The GradScaler has skipped all {stuck.sum()} recorded steps since."
    finding = Finding("non_finite", "error", name, site.kind, int(first), message, also)
    return dataclasses.replace(finding, rank=rank if rank >= 0 else None), entry


def _story(
    history: History, name: str, kind: str, previous: str | None, counts: str
) -> tuple[str, str]:
    """The module to blame, and the rest of the sentence."""
    this, last = shown(name), shown(previous or "")
    if kind in FORWARD_KINDS:
        found = (
            f"in the forward pass: the {'input' if kind == 'input' else 'output'} of {this} has "
            f"{counts}"
        )
        if previous is None:
            return (
                name,
                f"{found}. No layer here comes before it, so check its input and its weights.",
            )
        return (
            name,
            f"{found}, while that of {last} was finite. Look there and in between for a division, "
            "log, sqrt or overflow.",
        )
    if kind != "gradient":
        return (
            name,
            f"in the {kind.replace('_', ' ')} of {this}, which has {counts}. Check that layer's "
            "backward pass, and the optimizer's epsilon and learning rate.",
        )
    found = f"the gradient of {this}'s output has {counts}"
    if previous is None:
        return (
            name,
            f"in the backward pass, at its very start: {found}. Check the loss function and the "
            "targets.",
        )
    advice = "Look for an operation with an infinite slope, such as sqrt, log or a norm at 0."
    if _HARMLESS.fullmatch(history.module_types.get(previous, "")):
        return (
            name,
            f"in the backward pass, between {last} and {this}: {found}, while that of {last} was "
            f"finite. {advice}",
        )
    return (
        previous,
        f"in the backward pass of {last}: the gradient of its output was finite, but {found}. "
        f"{advice}",
    )
