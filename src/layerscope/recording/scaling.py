"""Follows a GradScaler without ever waiting for the device."""

from __future__ import annotations

from typing import Any

import torch

from ..kernels.torch_private import (
    backward_pass_id,
    initial_loss_scale,
    loss_scale,
    overflow_flags,
    unobserved,
)
from .pool import Pool


class LossScale:
    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler
        self._passes: dict[Pool, int] = {}
        self._before: torch.Tensor | float | None = None
        self._copy: torch.Tensor | None = None
        self._remember()

    def prepare(self, pool: Pool) -> None:
        """Before a gradient is recorded. The scale cannot change within a backward pass."""
        if pool.is_capturing():
            pool.unscale("gradient", loss_scale(self._scaler))
        elif self._passes.get(pool) != backward_pass_id():
            self._passes[pool] = backward_pass_id()
            pool.unscale("gradient", loss_scale(self._scaler))
            # Inductor refuses a lasting allocation while it warms up a CUDA graph.
            self._remember(may_allocate=False)

    def end_step(self) -> list[torch.Tensor]:
        """Scalars of which one is non-zero if the optimizer's step was skipped.

        Before `scaler.update()` those are its own flags; after it, a lowered scale is the sign.
        """
        if flags := overflow_flags(self._scaler):
            self._remember()
            self._before = None  # the coming update belongs to this step, not the next
            return flags
        scale = loss_scale(self._scaler)
        with unobserved():
            flags = [] if scale is None or self._before is None else [scale < self._before]
        self._remember()
        return flags

    def _remember(self, may_allocate: bool = True) -> None:
        scale = loss_scale(self._scaler)
        with unobserved():
            if scale is not None and self._copy is None and may_allocate:
                self._copy = torch.empty_like(scale)
            if scale is None or self._copy is None:  # before or in the first step
                self._before = initial_loss_scale(self._scaler)
            else:
                self._before = self._copy.copy_(scale)
