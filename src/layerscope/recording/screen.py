"""A glance at new rows, which says whether `diagnose` might find something sudden in them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..analysis.diagnosis.findings import Thresholds
from ..analysis.diagnosis.loss import LEAST_JUMP
from ..analysis.diagnosis.trends import jumps
from ..data.sites import FORWARD_KINDS
from ..data.summary import Array, Summary
from .batch import RowLabel

# Every rule compares with a longer past, so a jump that a rule finds is a jump here too.
_PAST = 8  # steps
_LIMITS = Thresholds()


class Screen:
    """For one device's rows, which only ever grow in number."""

    def __init__(self) -> None:
        self._past = np.zeros((0, 0))
        self._was_finite = np.zeros(0, bool)

    def is_suspicious(self, labels: Sequence[RowLabel], rows: Summary) -> bool:
        """`rows` has an axis of steps and one of labels."""
        if new := len(labels) - len(self._was_finite):
            sites = [label.source.site for label in labels]
            self._can_spike = np.array([site.kind in ("activation", "gradient") for site in sites])
            self._is_loss = np.array([site.name == "loss" for site in sites])
            self._past = np.pad(self._past, ((0, 0), (0, new)))
            self._was_finite = np.r_[self._was_finite, np.ones(new, bool)]
            self._is_mask = np.array([site.kind in (*FORWARD_KINDS, "attention") for site in sites])
        fields = rows.fields
        is_finite = fields["nans"] + fields["pos_infs"] + fields["neg_infs"] * ~self._is_mask == 0
        is_suspicious = bool((self._was_finite & ~is_finite).any())
        self._was_finite = is_finite[-1]
        sizes = np.concatenate([self._past, np.hypot(fields["mean"], fields["deviation"])])
        self._past, start = sizes[-_PAST:], len(self._past)
        return is_suspicious or self._has_jump(sizes, start)

    def _has_jump(self, sizes: Array, start: int) -> bool:
        peak = np.zeros_like(sizes)
        for lag in range(1, _PAST + 1):
            np.maximum(peak[lag:], sizes[:-lag], out=peak[lag:])
        sizes, peak = sizes[start:], peak[start:]
        in_loss = self._is_loss & (sizes > LEAST_JUMP * peak) & (peak > 0)
        return bool((jumps(sizes, peak, _LIMITS) & self._can_spike | in_loss).any())
