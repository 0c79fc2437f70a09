"""Checks what each variant records against float64 torch, from the same weights."""

from __future__ import annotations

import math
from collections import defaultdict

import torch

from ..data.sites import Site, shown
from .variants import Stds, Task, Variant, hooked

# Wide enough for bfloat16 results and for compiled arithmetic; another tensor's std is further off.
_TOLERANCE = 0.02


class Weights:
    """The parameters as they were, kept on the host."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._saved = [(p, p.detach().to("cpu", copy=True), p.grad) for p in model.parameters()]

    @torch.no_grad()
    def restore(self, gradients: bool = False) -> None:
        for parameter, value, gradient in self._saved:
            parameter.copy_(value)
            parameter.grad = gradient if gradients else None


class Reference:
    def __init__(self, task: Task, weights: Weights) -> None:
        self._task, self._weights = task, weights
        self._stds = self._measure()
        # With dropout or a new batch each time, only the sites can be compared.
        self._repeats = not self._differing(self._measure())

    def verdict(self, variant: Variant) -> str:
        """Runs the variant's first step."""
        self._weights.restore()
        variant.step()
        found = variant.stds()
        if not found:
            return "no: recorded nothing"
        kinds = {site.kind for site in found}
        if missing := [s for s in self._stds if s.kind in kinds and s not in found]:
            return f"no: lacks the {missing[0].kind} of {shown(missing[0].name)}"
        if not self._repeats or found.keys().isdisjoint(self._stds):
            return "sites only"
        if wrong := self._differing(found):
            return f"no: differs in the {wrong[0].kind} of {shown(wrong[0].name)}"
        return "yes"

    def _measure(self) -> Stds:
        """Of the layers that run once and return one tensor: tools differ on the others."""
        calls: dict[Site, list[float]] = defaultdict(list)
        self._weights.restore()
        hooked(self._task, lambda site, _, x: calls[site].append(x.double().std().item()))()
        return {site: stds[0] for site, stds in calls.items() if len(stds) == 1 and stds[0] >= 0}

    def _differing(self, found: Stds) -> list[Site]:
        return [
            site
            for site, std in self._stds.items()
            if site in found
            and not math.isclose(found[site], std, rel_tol=_TOLERANCE, abs_tol=1e-12)
        ]
