"""The four plots. Each takes a kind and a name or glob, and returns a Matplotlib Figure."""

from __future__ import annotations

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from ..data.history import History, whole_number
from ..data.summary import Array, share
from . import drawing
from .choice import at_most, choose, held, needs_magnitudes
from .drawing import Size

_SCALES = ("auto", "linear", "magnitude")
_STATISTICS = ("rms", "std", "mean", "absmax", "zeros")


def plot_stats(
    history: History, kind: str | None = None, name: str = "*", *, figsize: Size | None = None
) -> Figure:
    """Mean and standard deviation by step, a line for each site. Crosses mark NaN or Inf.

    >>> figure = plot_stats(getfixture("history"), "gradient")
    >>> [axes.get_ylabel() for axes in figure.axes]
    ['mean', 'standard deviation']
    """
    chosen = choose(history, kind, name)
    table = chosen.table
    figure, (left, right) = drawing.grid(2, figsize or (11.5, 4))
    for axes, values, title in (
        (left, table.mean, "mean"),
        (right, table.std, "standard deviation"),
    ):
        drawing.draw_lines(axes, chosen.steps, values, table.count > 0)
        axes.set_ylabel(title)
        _mark_non_finite(axes, chosen, legend=axes is left)
    # Both scales keep zero in view: a layer that has died has a mean and a deviation of exactly 0.
    if drawing.spans_decades(table.std):
        least = _small(table.std)
        if (table.std == 0).any():
            right.set_yscale("symlog", linthresh=least)
            right.set_ylim(bottom=-least / 4)
        else:
            right.set_yscale("log")
        if drawing.spans_decades(np.fmax.reduce(abs(table.mean))):
            left.set_yscale("symlog", linthresh=_small(np.fmax.reduce(abs(table.mean))))
            left.yaxis.get_major_locator().set_params(numticks=9)  # type: ignore[call-arg]
    drawing.name_lines(figure, _names(chosen))
    figure.suptitle(f"{_kind(chosen)}: mean and standard deviation")
    return figure


def plot_hist(
    history: History,
    kind: str | None = None,
    name: str = "*",
    *,
    scale: str = "auto",
    max_panels: int = 48,
    figsize: Size | None = None,
) -> Figure:
    """A heat map for each site: the share of its values in each bin, by step.

    `scale` is "linear", "magnitude", or "auto" for magnitudes wherever linear bins would say
    nothing. Of more than `max_panels` sites an even sample is drawn, and the title says so.

    >>> plot_hist(getfixture("history"), name="1").axes[0].get_title()
    '1 (ReLU)'
    """
    if scale not in _SCALES:
        raise ValueError(f"scale must be one of {', '.join(_SCALES)}, got {scale!r}")
    chosen = at_most(choose(history, kind, name), 400)
    sites = [
        chosen.sites[i] for i in drawing.spread(len(chosen), whole_number("max_panels", max_panels))
    ]
    logarithmic = {
        site: needs_magnitudes(chosen[site]) if scale == "auto" else scale == "magnitude"
        for site in sites
    }
    windows = {  # panels on the same scale share their limits
        which: drawing.occupied([chosen[s] for s in sites if logarithmic[s] == which], which)
        for which in set(logarithmic.values())
    }
    figure, panels = drawing.grid(len(sites), figsize)
    for axes, site in zip(panels, sites, strict=True):
        which = logarithmic[site]
        own = chosen.take(chosen[site].count > 0)
        x = drawing.step_edges(own)
        mesh = drawing.draw_heat_map(axes, x, own[site], which, windows[which])
        module_type = chosen.module_types.get(site.name)
        title = f"{site.name} ({module_type})" if module_type else site.name
        axes.set_title(drawing.label(title.strip()), fontsize=9)
    figure.colorbar(mesh, ax=panels, label="share of the step's values", aspect=40, pad=0.02)
    sample = f" ({len(sites)} of {len(chosen)} sites; choose with name=)"
    figure.suptitle(f"{_kind(chosen)}: distribution by step{sample * (len(sites) < len(chosen))}")
    return figure


def plot_dead(
    history: History, kind: str | None = None, name: str = "*", *, figsize: Size | None = None
) -> Figure:
    """The share of exact zeros by step. A healthy ReLU is near a half, a dead one at 1.

    >>> plot_dead(getfixture("history")).axes[0].get_ylabel()
    'share of zeros'
    """
    chosen = choose(history, kind, name)
    figure, (axes,) = drawing.grid(1, figsize or (8.5, 4))
    drawing.draw_lines(axes, chosen.steps, _statistic(chosen, "zeros"), chosen.table.count > 0)
    axes.set(ylabel="share of zeros", ylim=(-0.04, 1.04))  # 0 and 1 stay clear of the frame
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _mark_non_finite(axes, chosen)  # which are not zeros, and would look like a recovery
    drawing.name_lines(figure, _names(chosen))
    figure.suptitle(f"{_kind(chosen)}: share of zeros")
    return figure


def plot_overview(
    history: History,
    kind: str | None = None,
    name: str = "*",
    *,
    statistic: str = "rms",
    figsize: Size | None = None,
) -> Figure:
    """Layers by steps, coloured by "rms", "std", "mean", "absmax" or the share of "zeros".

    >>> figure = plot_overview(getfixture("history"), statistic="zeros")
    >>> [text.get_text() for text in figure.axes[0].get_yticklabels()]
    ['0', '1', '2']
    """
    if statistic not in _STATISTICS:
        raise ValueError(f"statistic must be one of {', '.join(_STATISTICS)}, got {statistic!r}")
    chosen = at_most(choose(history, kind, name), 600)
    values = held(_statistic(chosen, statistic), chosen.table.count > 0)
    height = min(2.2 + 0.16 * len(chosen), 11)
    figure, (axes,) = drawing.grid(1, figsize or (11, height))
    x, y = drawing.step_edges(chosen), np.arange(len(chosen) + 1) - 0.5

    marks = {"NaN or Inf": (chosen.table.nans + chosen.table.infs > 0, drawing.ALARM)}
    norm = {"mean": CenteredNorm(), "zeros": Normalize(0, 1)}.get(statistic, Normalize())
    if statistic not in ("mean", "zeros") and drawing.spans_decades(values, 1):
        norm = LogNorm()
        marks = {"exactly 0": (values == 0, "black"), **marks}
    colours = mpl.colormaps["PuOr" if statistic == "mean" else "viridis"].with_extremes(
        bad="#f0f0f0"
    )
    mesh = axes.pcolormesh(
        x, y, np.ma.masked_invalid(values.T), norm=norm, cmap=colours, rasterized=True
    )
    patches = []
    for meaning, (where, colour) in marks.items():
        if where.any():
            cells = np.ma.masked_equal(where.T, False)
            axes.pcolormesh(x, y, cells, cmap=ListedColormap([colour]), rasterized=True)
            patches.append(Patch(color=colour, label=meaning))
    if patches:
        figure.legend(handles=patches, loc="outside lower right", ncols=2, frameon=False)

    axes.invert_yaxis()
    axes.set_ylabel("layer, in execution order")
    drawing.name_ticks(axes.yaxis, _names(chosen), int(5 * figure.get_figheight()))
    drawing.step_axis(axes)
    meaning = "share of zeros" if statistic == "zeros" else statistic
    figure.colorbar(mesh, ax=axes, label=meaning, aspect=40, pad=0.02)
    figure.suptitle(f"{_kind(chosen)}: {meaning} by layer and step")
    return figure


def _statistic(history: History, name: str) -> Array:
    table = history.table
    return share(table.zeros, table.count) if name == "zeros" else np.asarray(getattr(table, name))


def _small(values: Array) -> float:
    """A power of ten under the least positive value."""
    return float(10 ** np.floor(np.log10(values[values > 0].min())))


def _names(history: History) -> list[str]:
    return [site.name for site in history]


def _kind(history: History) -> str:
    return history.sites[0].kind.replace("_", " ")


def _mark_non_finite(axes: Axes, chosen: History, legend: bool = True) -> None:
    steps = chosen.steps[(chosen.table.nans + chosen.table.infs).any(axis=1)]
    if len(steps):
        top, place = np.full(len(steps), 0.97), axes.get_xaxis_transform()
        marks = axes.scatter(steps, top, s=18, c=drawing.ALARM, marker="x", transform=place)
        axes.update_datalim(np.c_[steps, top], updatey=False)  # the lines may end before them
        axes.autoscale_view(scaley=False)
        if legend:
            axes.legend([marks], ["NaN or Inf"], fontsize=8, loc="best")
