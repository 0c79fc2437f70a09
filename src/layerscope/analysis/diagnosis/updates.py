"""Updates that are far too large or too small for their weights, and weights that never move."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...data.sites import FROZEN, is_rate, shown
from ...data.summary import Array
from .evidence import Case, first_known, lasting_since, listed, median
from .findings import Finding
from .silent import never_ran

_LOST_SHARE = 0.9
_LEAST_STANDSTILL = 5  # records


def ratios(case: Case) -> Iterator[Finding]:
    """Judged on weight matrices alone, and not on those that start at 0 and so are all update."""
    updates, weights, limits = case.of("update"), case.of("weight"), case.limits
    names = [name for name in updates.names if name in weights.columns and case.is_matrix(name)]
    if not names:
        return
    columns = np.array([updates.columns[name] for name in names])
    sizes = weights.at(updates.steps, weights.rms[:, [weights.columns[name] for name in names]])
    moves = updates.rms[:, columns]
    began_at_zero = np.isclose(first_known(sizes), first_known(moves), rtol=1e-5, atol=0)
    ratio = moves / np.where((sizes > 0) & ~began_at_zero, sizes, np.nan)
    known = ratio > 0
    # A rate that is too high soon inflates the weights and so hides itself. Any one step counts
    # if it moves most matrices that far; one matrix alone must keep it up.
    is_large = ratio > limits.large_update
    most = np.flatnonzero(is_large.sum(axis=1) > known.sum(axis=1) / 2)
    alone = lasting_since(ratio > limits.large_update / 2, known, 10)
    alone[known.sum(axis=0) < 10] = -1
    is_small = (ratio < limits.small_update) | (began_at_zero & (moves < limits.small_update / 50))
    all_small = np.c_[(is_small | ~(moves > 0)).all(axis=1)]
    (small,) = lasting_since(all_small, np.c_[known.any(axis=1)], len(ratio) // 2 + 1)

    def report(entry: int, chosen: Array, verdict: str, remedy: str) -> Finding:
        worst = chosen[np.abs(np.log(ratio[entry, chosen] / 1e-3)).argmax()]
        # A weight is read after its update, so the ratio levels off near 1.
        share = ratio[entry, worst]
        how_far = f"{share:.2g} of its size" if share < 0.7 else "about its whole size or more"
        message = (
            f"Updates are far too {verdict} at step {updates.steps[entry]}: "
            f"{updates.called(columns[worst])} moved by {how_far}, where about 1e-3 is usual. "
            f"{remedy} the learning rate{_rate_at(case, updates.steps[entry])}."
        )
        return updates.finding(
            "update_ratio", "warning", columns[worst], entry, message, columns[chosen]
        )

    if len(most):
        yield report(most[0], np.flatnonzero(is_large[most[0]]), "large", "Lower")
    elif (alone >= 0).any():
        entry = alone[alone >= 0].min()
        yield report(entry, np.flatnonzero(alone == entry), "large", "Lower")
    elif small >= 0 and not _is_warming_up(case) and _standstill(case) is None:
        yield report(small, np.flatnonzero(known[small]), "small", "Raise")


def _rate_at(case: Case, step: int) -> str:
    steps, rates = case.scalar("lr")
    return f", which was {rates[steps == step][0]:.2g}" if step in steps else ""


def _is_warming_up(case: Case) -> bool:
    rates = case.scalar("lr")[1]
    return len(rates) > 1 and rates[-1] > rates[-2]


def _standstill(case: Case) -> tuple[int, str] | None:
    """The step from which the learning rate, or every update, has all but vanished for good."""
    steps, rates = case.scalar("lr")
    for name in case.history.scalars:
        if is_rate(name) and np.array_equal(case.scalar(name)[0], steps):
            rates = np.maximum(rates, case.scalar(name)[1])
    updates = case.of("update")
    sizes = np.fmax.reduce(updates.rms, axis=1, initial=np.nan)
    for at, values, what in (
        (steps, rates, "The learning rate"),
        (updates.steps, sizes, "Every update"),
    ):
        if len(values) < _LEAST_STANDSTILL:
            continue
        peak, known = np.fmax.reduce(values), np.c_[~np.isnan(values)]
        (zero,) = lasting_since(np.c_[values == 0], known, max(_LEAST_STANDSTILL, len(at) // 50))
        (tiny,) = lasting_since(np.c_[values < peak * 1e-5], known, max(10, len(at) // 3))
        if zero >= 0 and peak > 0:
            before = f", after a peak of {peak:.2g}"
            return int(at[zero]), f"{what} has been exactly 0 since step {at[zero]}{before}"
        if tiny >= 0 and values is rates:
            fall = f"from {peak:.2g} to {values[tiny]:.2g} by step {at[tiny]}"
            return int(at[tiny]), f"{what} fell {fall}, and stayed there or below"
    return None


def stopped(case: Case) -> Iterator[Finding]:
    if (found := _standstill(case)) is not None:
        message = (
            f"{found[1]}, so the model no longer learns. A scheduler has likely run out: check "
            "its total number of steps, and whether it should be stepped by epoch or by batch."
        )
        names = case.of("update").names
        name, kind = (names[0], "update") if names else ("lr", "scalar")
        yield Finding("update_ratio", "warning", name, kind, found[0], message)


def rounded_away(case: Case) -> Iterator[Finding]:
    """In 16 bits, a step under half the gap to the next value leaves a weight as it was."""
    updates, gradients = case.of("update"), case.of("weight_gradient")
    if len(updates.steps) < case.limits.patience or _is_warming_up(case) or _standstill(case):
        return
    unchanged = median(updates.zeros[len(updates.steps) // 2 :])
    affected = []
    for column in np.flatnonzero(unchanged > _LOST_SHARE).tolist():
        name = updates.names[column]
        known = case.structure.parameters.get(name)
        if name in gradients.columns:
            is_dense = bool(median(gradients.zeros[:, gradients.columns[name]]) < 0.5)
        else:
            is_dense = "Embedding" not in case.history.module_types.get(name.rpartition(".")[0], "")
        if known and known.dtype.endswith("float16") and known.has_gradient and is_dense:
            affected.append(column)
    if affected:
        column = next((c for c in affected if case.is_matrix(updates.names[c])), affected[0])
        message = (
            f"The updates of {updates.called(column)} round away in "
            f"{case.structure.parameters[updates.names[column]].dtype}: {unchanged[column]:.0%} of "
            "its values stay the same in a step, though it gets gradients. Keep the weights in "
            "float32 under autocast, or use an optimizer with stochastic rounding."
        )
        yield updates.finding("update_ratio", "warning", column, 0, message, affected)


def motionless(case: Case) -> Iterator[Finding]:
    history, known = case.history, case.structure.parameters
    if not (history.mode == "train" or case.of("update").names) or _standstill(case):
        return
    excused = set(never_ran(history))
    kind, still = _unmoved(case)
    still = [name for name in still if name.rpartition(".")[0] not in excused]
    frozen = [name for name in still if history.module_types.get(name) == FROZEN]
    by_cause: dict[str, list[str]] = {}
    for name in still:
        facts = known.get(name)
        if name in frozen:
            continue
        if facts is None or facts.is_optimized is None:
            cause = (
                ". Check that the optimizer has it, that a gradient reaches it, and that the "
                "learning rate is not lost to rounding."
            )
        elif not facts.is_optimized:
            cause = (
                f", {'though it gets gradients' if facts.has_gradient else 'though it could'}: no "
                "optimizer holds it. Was the optimizer made before this layer was added, replaced "
                "or converted? If it is meant to be frozen, turn off its requires_grad."
            )
        elif not facts.has_gradient:
            cause = ": no gradient reaches it. Look behind it for detach(), .data or no_grad()."
        elif facts.dtype.endswith("float16") and name in case.of("update").columns:
            continue  # `rounded_away` tells it
        elif _is_cancelled(case, name, still):
            continue
        else:
            cause = (
                ", though it gets gradients and an optimizer holds it. Check its group's learning "
                "rate, that its gradients are not zero, and that zero_grad() does not come between "
                "backward() and step()."
            )
        by_cause.setdefault(cause, []).append(name)
    step = int(history.steps[0])
    for cause, (name, *others) in by_cause.items():
        also = f" Also affected: {listed(others)}." if others else ""
        message = f"{shown(name)} never moved{cause}{also}"
        yield Finding("update_ratio", "warning", name, kind, step, message, tuple(others))
    if frozen:
        name, *others = frozen
        also = f" Also affected: {listed(others)}." if others else ""
        message = f"{shown(name)} never moved, since it does not require a gradient.{also}"
        yield Finding("update_ratio", "info", name, kind, step, message, tuple(others))


def _is_cancelled(case: Case, name: str, still: list[str]) -> bool:
    """A norm or a softmax may cancel a bias, whose gradient is then too small to move it."""
    weight = f"{name.rpartition('.')[0]}.weight".lstrip(".")
    rates = [case.scalar(rate)[1] for rate in case.history.scalars if is_rate(rate)]
    has_moving_weight = weight in case.structure.parameters and weight not in still
    return name.endswith("bias") and has_moving_weight and all(one.any() for one in rates)


def _unmoved(case: Case) -> tuple[str, list[str]]:
    """By the updates or weights where they were recorded, else by what the host has noticed."""
    updates, weights = case.of("update"), case.of("weight")
    seen = weights if weights.names else updates
    if not seen.names:
        is_long = len(case.history.steps) > case.limits.patience
        return "weight", [
            name
            for name, p in case.structure.parameters.items()
            if is_long and p.has_gradient and p.is_optimized is False and not p.moves
        ]
    moved = {name for name, rms in zip(updates.names, updates.rms.T, strict=True) if any(rms > 0)}
    table = seen.table
    changed = np.zeros(len(seen.names), bool)
    for values in (table.mean, seen.rms, table.min, table.max) if seen is weights else ():
        changed |= np.fmax.reduce(values) != np.fmin.reduce(values)
    was_stepped = (seen.usable & ~seen.history.skipped[:, None]).sum(axis=0) >= case.limits.patience
    still = np.flatnonzero(was_stepped & ~changed)
    return seen.kind, [seen.names[column] for column in still if seen.names[column] not in moved]
