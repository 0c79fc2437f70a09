"""A history, thinned and packed for the page. Thinning keeps each window's peak."""

from __future__ import annotations

import base64
import gzip
from typing import Any

import numpy as np

from ...data.history import History
from ...data.summary import Array, share
from ..choice import at_most, needs_magnitudes

# Sites times entries, for all runs of a report together. They keep the file under 20 MB.
_CURVE_CELLS, _HISTOGRAM_CELLS = 200_000, 50_000
_LEAST_SHARE = 1e-5


def packed_run(history: History, label: str, runs: int) -> dict[str, Any]:
    """Arrays are site by site, so that the page finds a site's values in one stretch."""
    sites = max(len(history), 1) * runs
    curves = at_most(history, int(np.clip(_CURVE_CELLS // sites, 4, 2000)))
    coarse = at_most(
        curves, int(np.clip(_HISTOGRAM_CELLS * 104 // (history.table.bins + 64) // sites, 1, 300))
    )
    table = curves.table
    peak = table.rms
    if len(curves.steps) < len(history.steps):
        peak = np.fmax.reduceat(history.table.rms, np.searchsorted(history.steps, curves.steps))
    series = {
        "rms": peak,
        "mean": table.mean,
        "std": table.std,
        "absmax": table.absmax,
        "zeros": share(table.zeros, table.count),
        "nonfinite": share(table.nans + table.infs, table.count),
    }
    with np.errstate(over="ignore"):
        floats = {name: _encoded(values.T.astype("<f4")) for name, values in series.items()}
    counts = coarse.table
    return {
        "label": label,
        "mode": history.mode,
        "sites": [
            [*site, history.module_types.get(site.name, ""), needs_magnitudes(coarse[site])]
            for site in history
        ],
        "steps": curves.steps.tolist(),
        "lastSteps": curves.last_steps.tolist(),
        "series": floats,
        "histogramSteps": coarse.steps.tolist(),
        "edges": counts.edges.tolist(),
        "hist": _encoded(_log_shares(counts.hist, counts.count)),
        "magnitudes": _encoded(_log_shares(counts.magnitudes, counts.count)),
    }


def _log_shares(counts: Array, totals: Array) -> Array:
    """One byte each: 0 for none, and 1 to 255 for shares from 1e-5 to 1, in steps of 5%."""
    shares = np.clip(counts / np.maximum(totals, 1)[..., None], _LEAST_SHARE, 1)
    levels = np.rint(255 - 254 * np.log(shares) / np.log(_LEAST_SHARE))
    return np.where(counts, levels, 0).astype(np.uint8).transpose(1, 0, 2)


def _encoded(values: Array) -> str:
    return base64.b64encode(gzip.compress(values.tobytes(), 6, mtime=0)).decode()
