"""What goes into the model, and what its loss is given."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from ...data.summary import Summary
from .evidence import Case, Evidence, called, first_known, median
from .findings import Finding

_MULTIPLIES = re.compile(r"(Lazy)?(Linear|Conv.d)")
_RESHAPES = re.compile(r"(Unf|F)latten|Identity|Dropout.*|.*Pad.d|Rearrange")


def input_scale(case: Case) -> Iterator[Finding]:
    inputs, limit = case.of("input"), case.limits.input_size
    seen = inputs if inputs.names else case.of("activation")
    if not _is_watched_at(case, 0):
        return
    for column, name in enumerate(seen.names):
        if not (_MULTIPLIES.fullmatch(seen.types[column]) and _takes_the_input(case, seen, column)):
            continue
        size, layer = seen.rms[0, column], seen.called(column)
        if seen is inputs:
            first = seen.table[0, column]
            is_off = size > limit or 0 < seen.total.absmax[column] < 0.2 / limit
            evidence = f"that of {layer} goes from {first.min:.3g} to {first.max:.3g}"
        else:
            is_off = not seen.steps[0] and size > limit * max(_initial_gain(case, name), 1)
            evidence = f"the first layer, {layer}, gives an RMS of {size:.3g} before any update"
        if is_off:
            message = (
                f"The inputs are far from unit scale: {evidence}. Normalize them; pixels of 0 to "
                f"255 must be divided by 255, once.{case.to_record('input')}"
            )
            yield seen.finding("input_scale", "warning", column, 0, message)
            return


def _is_watched_at(case: Case, end: int) -> bool:
    """Whether the model's first (0) or last (-1) layer with weights is among the history's sites.

    If a selection left it out, the history's own first or last layer is one from the middle.
    """
    layers = [name.rpartition(".")[0] for name in case.structure.parameters if "." in name]
    names = {site.name for site in (*case.history, *case.history.silent)}
    return not layers or layers[end] in names


def _takes_the_input(case: Case, seen: Evidence, column: int) -> bool:
    """Layers such as Flatten may come before it."""
    before = case.structure.sources.get(seen.names[column], seen.names[:column])
    return all(
        _RESHAPES.fullmatch(case.history.module_types.get(name, ""))
        and _takes_the_input(case, seen, seen.columns[name])
        for name in before
        if seen.columns.get(name, column) < column
    ) and all(name in seen.columns for name in before)


def _initial_gain(case: Case, layer: str) -> float:
    """By how much its weights enlarge an input, at the least. They are read after an update."""
    name, weights, updates = f"{layer}.weight".lstrip("."), case.of("weight"), case.of("update")
    if name not in weights.columns:
        return 1
    moved = first_known(updates.rms)[updates.columns[name]] if name in updates.columns else 0
    size = abs(first_known(weights.rms)[weights.columns[name]] - moved)
    return float(size * np.sqrt(case.fan_in(name) or 1))


def _last_layer(case: Case) -> str | None:
    """The model's own output has the first gradient, if it is watched."""
    names = [name for name in case.of("gradient").names if name]
    is_known = names and names[0] in case.of("activation").columns and _is_watched_at(case, -1)
    return names[0] if is_known else None


def _feeds_softmax(case: Case, name: str) -> bool:
    """The gradient of a cross-entropy's logits adds up to zero in each row, and has few zeros."""
    seen = case.of("gradient")
    column = seen.columns[name]
    is_balanced = median(abs(seen.mean[:, column]) / seen.rms[:, column]) < 1e-4
    return bool(is_balanced and first_known(seen.zeros)[column] < 0.9)


def classes_of(case: Case) -> int | None:
    """The width of the last layer with weights."""
    shapes = [
        known.shape
        for name in case.of("gradient").names or case.of("activation").names[::-1]
        if (known := case.structure.parameters.get(f"{name}.weight".lstrip(".")))
    ]
    return shapes[0][0] if shapes and len(shapes[0]) > 1 and _is_watched_at(case, -1) else None


def squashed_output(case: Case) -> Iterator[Finding]:
    """A loss that takes logits, given values that are already probabilities or are cut at 0."""
    if (name := _last_layer(case)) is None:
        return
    seen = case.of("gradient")
    column = seen.columns[name]
    kind, cells = seen.types[column], seen.table[:, column]
    if kind in ("Softmax", "Sigmoid", "ReLU") and _feeds_softmax(case, name):
        loss = "a cross-entropy, whose gradient adds up to zero"
    elif kind == "Sigmoid" and _is_sigmoid_again(cells[seen.usable[:, column]]):
        loss = "a loss with a sigmoid of its own, whose gradient stays within 0.27 to 0.73"
    else:
        return
    message = (
        f"The output of {called(case.history, name)} seems to go into {loss}. Such a loss expects "
        f"raw logits, so remove the {kind}."
    )
    yield seen.finding("output", "warning", column, 0, message)


def _is_sigmoid_again(gradient: Summary) -> bool:
    """For p in 0 to 1, sigmoid(p) lies in 0.5 to 0.731, and so is 0.269 to 0.731 from a label."""
    largest, usual = gradient.absmax * gradient.count, gradient.rms * gradient.count
    return len(largest) >= 5 and bool(
        ((largest > 0.49) & (largest < 0.732) & (usual > 0.268)).all()
    )
