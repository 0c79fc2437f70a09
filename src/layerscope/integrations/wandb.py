"""Scalars and histograms for Weights & Biases, from the counts that were already made."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import wandb

from ..history import History
from .dashboard import entries

if TYPE_CHECKING:
    from ..recording.monitor import Monitor

__all__ = ["attach", "log"]

_STEP = "layerscope/step"
_MAX_BINS = 512


def log(history: History, run: wandb.Run, *, histograms: bool = True) -> None:
    """Logs every step of a history, against the axis `layerscope/step`.

    Steps arrive late, and W&B's own step cannot go back. Each call of `run.log` advances that one,
    so log your own metrics without `step=`.
    """
    run.define_metric(_STEP)
    run.define_metric("layerscope/*", step_metric=_STEP)
    for step, scalars, found in entries(history, histograms):
        row: dict[str, Any] = dict(scalars)
        for tag, (counts, edges) in found.items():
            starts = np.arange(0, len(counts), -(-len(counts) // _MAX_BINS))
            merged = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
            row[tag] = wandb.Histogram(np_histogram=merged)
        run.log({_STEP: step, **{f"layerscope/{tag}": value for tag, value in row.items()}})


def attach(monitor: Monitor, run: wandb.Run, *, histograms: bool = True) -> None:
    """Logs while the training runs, from a background thread. Close the monitor before the run."""
    monitor.subscribe(functools.partial(log, run=run, histograms=histograms))
