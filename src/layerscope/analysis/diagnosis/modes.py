"""Dropout and BatchNorm in the wrong mode."""

from __future__ import annotations

from collections.abc import Iterator

from .evidence import Case, listed
from .findings import Finding


def findings(case: Case) -> Iterator[Finding]:
    history, layers = case.history, case.structure.mode_layers
    silent = set(history.silent)
    present = [name for name in layers if (name, "activation") not in silent]

    def finding(names: list[str], step: int, text: str, severity: str = "warning") -> Finding:
        name, *others = names
        also = f" Also affected: {listed(others)}." if others else ""
        message = f"{name} ({layers[name].type}) {text}{also}"
        return Finding("wrong_mode", severity, name, "activation", step, message, tuple(others))

    for mode, text in (
        (
            "train",
            "is in eval mode from step {} on, while the model and the weights beside it train. "
            "Call model.train() after each validation and after loading a part.",
        ),
        (
            "eval",
            "is in train mode while the model is evaluated at step {}, which makes the results "
            "noisy or wrong. Call model.eval() on the whole model, last.",
        ),
    ):
        odd = [
            n for n in present if layers[n].odd_in == mode and (mode == "eval" or layers[n].trains)
        ]
        if odd := [name for name in odd if layers[name].odd_since <= history.last_steps[-1] + 1]:
            step = min(layers[name].odd_since for name in odd)
            yield finding(odd, step, text.format(step))

    training = [name for name in present if layers[name].trains]
    is_stepped = "lr" in history.scalars or case.of("update").names
    if history.mode == "eval" and training and is_stepped and case.of("gradient").names:
        text = (
            "is in eval mode, with the whole model, while it trains. Call model.train() after "
            "loading the model, and after each validation."
        )
        yield finding(training, int(history.steps[0]), text)
    elif history.mode == "train" and (steps := _passes_without_backward(case, training)):
        text = (
            f"ran in train mode without a backward pass at step {steps[0]}"
            f"{f' and {len(steps) - 1} later steps' if len(steps) > 1 else ''}. If that is a "
            "validation, call model.eval() before it; if it is meant, use monitor.paused()."
        )
        yield finding(training, steps[0], text)


def _passes_without_backward(case: Case, names: list[str]) -> list[int]:
    """The odd steps in which a layer gave more values than it got gradients for."""
    forward, backward = case.of("activation"), case.of("gradient")
    name = next((n for n in names if n in forward.columns and n in backward.columns), None)
    if name is None:
        return []
    made = forward.table.count[:, forward.columns[name]]
    used = backward.at(forward.steps, backward.table.count[:, backward.columns[name]])
    is_odd = (made > used) & (used > 0) & (forward.steps > 0)  # step 0 may hold a trial pass
    is_rare = (made == used).sum() >= max(2 * is_odd.sum(), 5)
    return forward.steps[is_odd].tolist() if is_rare else []
