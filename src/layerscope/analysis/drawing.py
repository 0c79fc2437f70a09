"""The pieces that the Matplotlib figures are made of."""

from __future__ import annotations

import math
from collections.abc import Sequence

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.collections import QuadMesh
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ..data.history import History
from ..data.sites import shown
from ..data.summary import LOWEST_MAGNITUDE, MAGNITUDE_SLOTS, Array, Summary, share, unclamped_hist

Size = tuple[float, float]

ALARM = "#d62728"
_MAX_LEGEND = 20
_LEAST_SHARE = 1e-4


def label(name: str, width: int = 44) -> str:
    """A name as plain text: Matplotlib would read `$...$` as a formula."""
    name = shown(name)
    if len(name) > width:
        name = f"{name[: width // 4]}…{name[width // 4 + 1 - width :]}"
    return name.replace("$", r"\$")


def grid(
    panels: int, figsize: Size | None, panel_size: Size = (3.9, 2.5)
) -> tuple[Figure, list[Axes]]:
    columns = panels if panels <= 3 else min(math.ceil(math.sqrt(panels)), 6)
    rows = math.ceil(panels / columns)
    figsize = figsize or (panel_size[0] * columns + 1, panel_size[1] * rows + 0.6)
    figure = plt.figure(figsize=figsize, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def step_axis(axes: Axes, name: str = "step") -> None:
    axes.set_xlabel(name)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def step_edges(history: History) -> Array:
    """Each entry reaches to the next one, so that skipped steps leave no stripes."""
    steps = history.steps
    last = max(
        history.last_steps[-1] + 1 - steps[-1], steps[-1] - steps[-2] if len(steps) > 1 else 1
    )
    return np.append(steps, steps[-1] + last) - 0.5


def layer_colours(count: int) -> Array:
    if count <= 10:
        return np.array(mpl.colormaps["tab10"](np.arange(count)))
    return np.array(mpl.colormaps["turbo"](np.linspace(0.03, 0.97, count)))


def draw_lines(axes: Axes, steps: Array, values: Array, recorded: Array | None = None) -> None:
    """One line for each column of `values`, through the entries in which it `recorded`.

    A point with no neighbour gets a marker.
    """
    colours = layer_colours(values.shape[1])
    recorded = np.ones(values.shape, bool) if recorded is None else recorded
    for whole, own, colour in zip(values.T, recorded.T, colours, strict=True):
        column = whole[own]
        known = np.pad(np.isfinite(column), 1)
        alone = known[1:-1] & ~known[:-2] & ~known[2:]
        width = 1.4 if values.shape[1] <= _MAX_LEGEND else 0.7
        axes.plot(
            steps[own], column, color=colour, linewidth=width, marker=".", markevery=alone.tolist()
        )
    axes.grid(alpha=0.25)
    step_axis(axes)


def name_lines(figure: Figure, names: Sequence[str]) -> None:
    """A legend, or for many layers a colour bar with some of their names along it."""
    colours = layer_colours(len(names))
    if len(names) <= _MAX_LEGEND:
        handles = [Line2D([], [], color=colour) for colour in colours]
        legend = figure.legend(
            handles,
            ["-"] * len(names),
            loc="outside right center",
            title="layer",
            fontsize=8,
            frameon=False,
        )
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(label(name))  # given directly, a name that starts with _ is dropped
        return
    scale = ScalarMappable(Normalize(-0.5, len(names) - 0.5), mpl.colors.ListedColormap(colours))
    bar = figure.colorbar(scale, ax=figure.axes, label="layer")
    name_ticks(bar.ax.yaxis, names, 16)
    bar.ax.invert_yaxis()


def name_ticks(axis: Axis, names: Sequence[str], most: int) -> None:
    chosen = spread(len(names), most)
    axis.set_ticks(chosen, [label(names[index]) for index in chosen], fontsize=8)


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices, evenly spaced from the first to the last."""
    return [int(index) for index in np.linspace(0, count - 1, min(count, most)).round()]


def spans_decades(values: Array, decades: float = 2) -> bool:
    positive = values[np.isfinite(values) & (values > 0)]
    return bool(positive.size and np.log10(positive.max()) - np.log10(positive.min()) > decades)


def occupied(summaries: Sequence[Summary], magnitudes: bool) -> slice:
    """The bins or slots worth showing for all of `summaries`, with a margin."""
    shares = [share(s.magnitudes if magnitudes else s.hist, s.count[:, None]) for s in summaries]
    used = np.flatnonzero(np.any([(part >= _LEAST_SHARE).any(axis=0) for part in shares], axis=0))
    size = shares[0].shape[1]
    return slice(max(used[0] - 1, 0), min(used[-1] + 2, size)) if len(used) else slice(0, size)


def draw_heat_map(
    axes: Axes, x: Array, summary: Summary, magnitudes: bool, window: slice
) -> QuadMesh:
    """The distribution by step. What has no place on the scale gets a strip of its own."""
    nonfinite = summary.nans + summary.infs
    if magnitudes:
        counts = summary.magnitudes[:, window].copy()
        counts[:, 0] += summary.magnitudes[:, : window.start].sum(axis=1)
        counts[:, -1] += summary.magnitudes[:, window.stop :].sum(axis=1)
        edges = (np.arange(MAGNITUDE_SLOTS + 1) + LOWEST_MAGNITUDE) * math.log10(2)
        under, over = {"zero": summary.zeros}, {"clamped": summary.below + summary.above}
    else:
        counts, edges = unclamped_hist(summary)[:, window], summary.edges
        under, over = {"below": summary.below}, {"above": summary.above}
    edges = edges[window.start : window.stop + 1]
    low, high = edges[0], edges[-1]
    norm = LogNorm(_LEAST_SHARE, 1, clip=True)

    def paint(y: Array, part: Array, colours: mpl.colors.Colormap) -> QuadMesh:
        shares = np.ma.masked_where(part == 0, share(part, summary.count[:, None]))
        colours = colours.with_extremes(bad="#f0f0f0")
        return axes.pcolormesh(x, y, shares.T, norm=norm, cmap=colours, rasterized=True)

    viridis = mpl.colormaps["viridis"]
    mesh = paint(edges, counts, viridis)
    ticks = MaxNLocator(5, integer=magnitudes, min_n_ticks=1).tick_values(low, high)
    marks = {t: f"1e{t:g}" if magnitudes else f"{t:.4g}" for t in ticks if low <= t <= high}
    unit = (high - low) / 11
    strips = [(low - 1.5 * unit, under, viridis), (high + 0.5 * unit, over, viridis)]
    strips.append((high + 1.8 * unit, {"NaN, Inf": nonfinite}, mpl.colors.ListedColormap([ALARM])))
    for bottom, strip, colours in strips:
        for name, part in strip.items():
            paint(np.array([bottom, bottom + unit]), part[:, None], colours)
            marks[bottom + unit / 2] = name
    axes.set_yticks(list(marks), list(marks.values()))
    axes.set_ylabel("|value|" if magnitudes else "value")
    axes.tick_params(labelsize=8)
    axes.spines[:].set_visible(False)
    step_axis(axes)
    return mesh
