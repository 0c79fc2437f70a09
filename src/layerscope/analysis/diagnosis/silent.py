"""What should have been recorded and was not."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...data.history import History
from ...data.sites import shown
from .findings import Finding, Thresholds

_HAS_WEIGHTS = re.compile(r"Linear|Conv.*|Embedding|LSTM|GRU|RNN")


def findings(history: History, limits: Thresholds) -> Iterator[Finding]:
    yield from _modules(history)
    if history and history.mode == "train":
        yield from _gradients(history)
        yield from _left_in_eval_mode(history, limits)


def never_ran(history: History) -> list[str]:
    ran = {site.name for site in history}
    modules = dict.fromkeys(
        name for name, kind in history.silent if kind in ("activation", "gradient")
    )
    # MultiheadAttention uses the weights of its out_proj without calling it.
    return [
        n
        for n in modules
        if n not in ran and history.module_types.get(n) != "NonDynamicallyQuantizableLinear"
    ]


def _modules(history: History) -> Iterator[Finding]:
    names = never_ran(history)
    weighty = [name for name in names if _HAS_WEIGHTS.fullmatch(history.module_types.get(name, ""))]
    if names:
        name, *others = dict.fromkeys(weighty + names)
        more = (
            f", nor did {len(others)} other watched modules"
            if len(others) > 1
            else f", nor did {shown(others[0])}"
            if others
            else ""
        )
        message = (
            f"{shown(name)} never ran{more}. If that is a surprise, check that the model calls "
            "it, as module(x) and not as module.forward(x)."
        )
        kind = next(kind for other, kind in history.silent if other == name)
        step = int(history.steps[0]) if len(history.steps) else 0
        yield Finding(
            "silent",
            "warning" if weighty or not history else "info",
            name,
            kind,
            step,
            message,
            tuple(others),
        )


def _gradients(history: History) -> Iterator[Finding]:
    names = [
        name
        for name, kind in history.silent
        if kind == "gradient"
        and (name, "activation") in history
        and _HAS_WEIGHTS.fullmatch(history.module_types.get(name, ""))
    ]
    if names:
        *others, last = names  # the cut is behind the last of them
        before = f", nor {len(others)} more layers with weights" if others else ""
        message = (
            f"No gradient reached {shown(last)}{before}. Unless that is frozen, look behind it "
            "for detach() or no_grad(), and check that backward() is called."
        )
        yield Finding(
            "silent", "info", last, "gradient", int(history.steps[0]), message, tuple(others)
        )


def _left_in_eval_mode(history: History, limits: Thresholds) -> Iterator[Finding]:
    last = int(history.last_steps[-1])
    if history.last_eval_backward >= last + limits.patience:
        message = (
            f"The records in train mode end at step {last}, but backward passes go on in eval mode "
            f"until step {history.last_eval_backward}. Is model.train() missing after a "
            "validation? Those steps are in the history of mode 'eval', and are not judged here."
        )
        yield Finding("silent", "warning", *history.sites[0], last + 1, message)
