import io

import matplotlib as mpl
import numpy as np
import pytest
import torch
from matplotlib.collections import QuadMesh
from torch import nn

import layerscope

PLOTS = [
    layerscope.plot_stats,
    layerscope.plot_hist,
    layerscope.plot_dead,
    layerscope.plot_overview,
]


def history_of(steps):
    """`steps` holds, for each step, a tensor for each name."""
    model = nn.ModuleDict({name: nn.Identity() for name in steps[0]})
    with layerscope.watch(model) as monitor:
        for tensors in steps:
            for name, x in tensors.items():
                model[name](x)
            monitor.step()
    return monitor.history()


def drawn_text(figure):
    """The text that a viewer would see, read back from an SVG."""
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    return svg.getvalue()


def test_lines_hold_the_recorded_values(history):
    means, stds = layerscope.plot_stats(history, "gradient", "[01]").axes
    np.testing.assert_array_equal(means.lines[0].get_ydata(), history["1", "gradient"].mean)
    np.testing.assert_array_equal(stds.lines[1].get_ydata(), history["0", "gradient"].std)
    (line,) = layerscope.plot_dead(history, name="1").axes[0].lines
    np.testing.assert_array_equal(line.get_ydata(), history["1", "activation"].zeros / 128)


def test_clamped_and_non_finite_shares_stand_apart():
    x = torch.cat(
        [torch.linspace(-9, 9, 60), torch.tensor([-50.0] * 5 + [50.0] * 15 + [torch.nan] * 20)]
    )
    axes = layerscope.plot_hist(history_of([{"a": x}])).axes[0]
    shares = [mesh.get_array().sum() for mesh in axes.collections if isinstance(mesh, QuadMesh)]
    assert shares == pytest.approx([0.6, 0.05, 0.15, 0.2])
    assert {"below", "above", "NaN, Inf"} <= {text.get_text() for text in axes.get_yticklabels()}


def test_the_magnitude_scale_is_used_where_bins_say_nothing():
    x = torch.randn(1000)
    history = history_of([{"normal": x, "relu": x.relu(), "tiny": x * 1e-7, "huge": x * 1e4}])
    labels = [axes.get_ylabel() for axes in layerscope.plot_hist(history).axes[:4]]
    assert labels == ["value", "value", "|value|", "|value|"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("plot", PLOTS)
@pytest.mark.parametrize(
    "values", [[0.0, 0.0], [torch.nan, torch.inf], [1e38, -1e-40], [1.0]], ids=str
)
def test_odd_names_and_values(plot, values):
    x = torch.tensor(values)
    text = drawn_text(plot(history_of([{r"$\frac$": x, "_hidden": x}] * len(values))))
    assert r"$\frac$" in text
    assert "_hidden" in text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("plot", PLOTS)
@pytest.mark.slow
def test_hundreds_of_layers(plot):
    history = history_of([{f"layer{i}": torch.randn(20) * 1.05**i for i in range(300)}] * 3)
    text = drawn_text(
        plot(history, max_panels=8) if plot is layerscope.plot_hist else plot(history)
    )
    assert "layer0" in text
    assert "layer299" in text


def test_thinning_a_long_run_keeps_a_single_nan():
    steps = [{"a": torch.tensor([torch.nan if step == 777 else 1.0])} for step in range(2000)]
    figure = layerscope.plot_overview(history_of(steps))
    assert figure.axes[0].collections[-1].get_array().count() == 1
    assert "NaN or Inf" in drawn_text(figure)


@pytest.mark.parametrize("plot", PLOTS)
def test_nothing_to_show_names_the_cause(plot, history):
    with pytest.raises(ValueError, match="no watched module ran"):
        plot(layerscope.watch(nn.ReLU()).history())
    with pytest.raises(ValueError, match="was backward"):
        plot(history_of([{"a": torch.ones(2)}]), "gradient")
    with pytest.raises(ValueError, match=r"watch\(kinds="):
        plot(history, "input")
    with pytest.raises(ValueError, match="no activation site matches 'x'; there are '0'"):
        plot(history, name="x")
    with pytest.raises(TypeError, match=r"monitor\.history"):
        plot(layerscope.watch(nn.ReLU()))


def test_marks_for_nan_stay_in_view_after_the_lines_end():
    history = history_of([{"a": torch.randn(9) * (torch.nan if s > 4 else 1)} for s in range(30)])
    for axes in layerscope.plot_stats(history).axes:
        assert axes.get_xlim()[1] > 29


def test_a_schedule_leaves_no_holes_in_lines_or_maps():
    model = nn.Sequential(nn.Identity(), nn.Identity())
    with layerscope.watch(model, every={"1": 4}) as monitor:
        for step in range(12):
            model(torch.full((2,), step + 1.0))
            monitor.step()
    history = monitor.history()
    rare = layerscope.plot_stats(history).axes[0].lines[1]
    assert (list(rare.get_xdata()), list(rare.get_ydata())) == ([0, 4, 8], [1, 5, 9])
    cells = layerscope.plot_overview(history).axes[0].collections[0].get_array()
    assert cells[1].tolist() == [1] * 4 + [5] * 4 + [9] * 4


def panel(figure, title):
    return next(axes for axes in figure.axes if axes.get_title() == title)


def test_blocks_get_a_panel_for_each_role_with_the_loss_above(transformer_history):
    history = transformer_history
    figure = layerscope.plot_stats(history)
    lines = panel(figure, "linear1").lines
    for block, line in enumerate(lines):
        np.testing.assert_array_equal(
            line.get_ydata(), history[f"0.{block}.linear1", "activation"].std
        )
    assert len({tuple(line.get_color()) for line in lines}) == 4
    np.testing.assert_array_equal(
        panel(figure, "loss").lines[0].get_ydata(), history.scalars["loss"]
    )


def test_depth_and_update_ratios_hold_the_recorded_values(transformer_history):
    history, names = transformer_history, [f"0.{block}.linear2" for block in range(4)]
    line = panel(layerscope.plot_depth(history, "gradient", step=3), "linear2").lines[0]
    assert line.get_xydata().tolist() == [
        [i, history[n, "gradient"].rms[3]] for i, n in enumerate(names)
    ]
    name = "0.1.linear1.weight"
    line = layerscope.plot_updates(history, name).axes[0].lines[0]
    np.testing.assert_allclose(
        line.get_ydata(), history[name, "update"].rms / history[name, "weight"].rms
    )
    with pytest.raises(ValueError, match="it has 0 to 5"):
        layerscope.plot_depth(history, step=9)


@pytest.mark.parametrize("against", ["past", "peers"])
def test_the_odd_block_stands_out(against):
    sizes = [
        [
            (i + 1 if against == "past" else 1) * (5 if (i, step) == (2, 3) else 1.0)
            for i in range(4)
        ]
        for step in range(4)
    ]
    history = history_of(
        [{f"b{i}": torch.full((2,), x) for i, x in enumerate(row)} for row in sizes]
    )
    want = np.ones((4, 4))
    want[2, 3] = 5
    np.testing.assert_allclose(
        layerscope.plot_overview(history, against=against).axes[0].collections[0].get_array(), want
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("plot", [*PLOTS, layerscope.plot_depth])
def test_several_runs_and_a_class_as_name(plot, history, transformer_history):
    text = drawn_text(plot({"$small$": history, "large": transformer_history}, name=nn.Linear))
    assert "$small$" in text
    assert "large" in text
    assert len(layerscope.plot_dead(history, name=nn.Linear).axes[0].lines) == 2
    with pytest.raises(ValueError, match="in 'a', no activation site is of the class Conv2d"):
        plot({"a": history}, name=nn.Conv2d)


def test_a_mask_is_not_marked_as_a_fault_but_a_new_infinity_is():
    model = torch.nn.ModuleList([torch.nn.Identity(), torch.nn.Identity()])
    with layerscope.watch(model) as monitor:
        for step in range(6):
            model[0](torch.tensor([1, -torch.inf]))
            model[1](torch.tensor([1, -torch.inf if step == 5 else 2.0]))
            monitor.step()
    marked = [bool(layerscope.plot_overview(monitor.history(), name=n).legends) for n in "01"]
    assert marked == [False, True]


def by_width(widths, steps=3):
    return {
        width: history_of([{"flat": torch.ones(4), "grows": torch.full((4,), width * 1.0)}] * steps)
        for width in widths
    }


def test_runs_of_one_site_share_a_panel():
    runs = {f"width {width}": one for width, one in by_width(range(1, 7)).items()}
    figure = layerscope.plot_stats(runs, name="grows")
    means, _ = figure.axes
    assert [line.get_ydata()[0] for line in means.lines] == [1, 2, 3, 4, 5, 6]
    assert [text.get_text() for text in figure.legends[0].texts] == list(runs)


def test_a_sweep_draws_each_site_against_the_setting():
    runs = by_width([256, 64]) | by_width([1024], steps=2)
    figure = layerscope.plot_sweep(runs, xlabel="width")
    flat, grows = figure.axes[0].lines[:2]
    assert list(flat.get_ydata()) == [1, 1, 1]
    assert list(grows.get_xdata()) == list(grows.get_ydata()) == [64, 256, 1024]
    assert "at step 1" in drawn_text(figure)
    with pytest.raises(TypeError, match="under a number"):
        layerscope.plot_sweep({"wide": runs[64]})


def test_the_labels_of_findings_cover_no_curve():
    model = nn.ModuleDict({"a_long_name_" * 6: nn.Identity()})
    with layerscope.watch(model) as monitor:
        for step in range(8):
            next(iter(model.values()))(torch.full((2,), torch.nan if step == 6 else 1.0))
            monitor.step(loss=1.0)
    figure = layerscope.plot_stats(monitor.history())
    figure.canvas.draw()
    (label,) = [text for axes in figure.axes for text in axes.texts if "step 6" in text.get_text()]
    box = label.get_window_extent()
    assert figure.bbox.x0 <= box.x0 and box.x1 <= figure.bbox.x1
    assert not any(box.overlaps(axes.bbox) for axes in figure.axes if axes.lines)


def test_the_names_of_runs_cover_no_loss(transformer_history):
    runs = {f"learning rate {n}": transformer_history for n in range(6)}
    figure = layerscope.plot_stats(runs, name=transformer_history.sites[0].name)
    figure.draw_without_rendering()
    legends = [axes.get_legend() for axes in figure.axes if axes.get_ylabel() == "loss"]
    panels = [axes.get_window_extent() for axes in figure.axes if axes.lines]
    assert legends and all(not one.get_window_extent().count_overlaps(panels) for one in legends)
