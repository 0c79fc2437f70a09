"""Recomputes every number and every claim of a finding from the history, without the rules' code.

conftest.py installs it for all tests and benchmarks, so it sees each finding of `diagnose` and each
live alert. For every rule there is a function of the same name in snake case. It returns the
expected value of each numeric field, and proves each claim that the rule's words can make.

An alert is found in a thinned window. Its numbers are checked in that window, and its claims, such
as "since step 12", in all the steps that the monitor had recorded by then.
"""

import contextlib
import dataclasses
import math
import re
import threading

import numpy as np

import layerscope
from layerscope.analysis.diagnosis.rule import Rule, own_numbers
from layerscope.data.merging import merge
from layerscope.data.summary import LOWEST_MAGNITUDE as LOWEST
from layerscope.recording.alerts import Alerts

CLAIMS = r"\b(never|since|first|stayed|always|every|all|from step [\d,]+ to)\b"
_live = threading.local()
checked = {}
"""The text of the first finding of each rule that has been checked."""
failures = []


class Records:
    """Plain series of one history, within the steps that a rule was given."""

    def __init__(self, history, judged):
        self.history = history.take((history.steps >= judged[0]) & (history.steps <= judged[1]))

    def series(self, name, kind, field="rms"):
        """Return the steps and values of a site's records, or of a scalar."""
        history = self.history
        if kind == "scalar":
            values = history.scalars.get(name)
            values = history[name, "activation"].mean if values is None else values
            return history.steps[np.isfinite(values)], values[np.isfinite(values)]
        cells = history[name, kind]
        known = cells.count > 0
        if "gradient" in kind or kind == "update":
            known &= ~(history.skipped & (history.steps == history.last_steps))
        with np.errstate(all="ignore"):
            values = cells.zeros / cells.count if field == "zeros" else getattr(cells, field)
        return history.steps[known], values[known]

    def cell(self, name, kind, step):
        return self.history[name, kind][self.entry(step)]

    def entry(self, step):
        (entry,) = np.flatnonzero((self.history.steps <= step) & (step <= self.history.last_steps))
        return entry

    def at(self, name, kind, step, field="rms"):
        steps, values = self.series(name, kind, field)
        return values[steps.tolist().index(self.history.steps[self.entry(step)])]

    def since(self, name, kind, step, field="rms"):
        steps, values = self.series(name, kind, field)
        return values[steps >= step]

    def before(self, name, kind, step, field="rms"):
        steps, values = self.series(name, kind, field)
        return values[steps < step]

    def rates(self):
        """Return the steps and the highest learning rate of each."""
        groups = [
            one for name, one in self.history.scalars.items() if re.fullmatch(r"lr(_\d+)?", name)
        ]
        highest = np.fmax.reduce(groups) if groups else self.history.steps * np.nan
        return self.history.steps[np.isfinite(highest)], highest[np.isfinite(highest)]


class Check:
    """One occurrence with its records. `proves` notes the claim words that a condition backs."""

    def __init__(self, fault, history, everything):
        self.fault, self.site, self.proven = fault, (fault.name, fault.kind), set()
        self.seen, self.all = Records(history, fault.judged), Records(everything, fault.judged)
        self.history, self.onset = history, max(fault.steps[1], fault.recorded_at)

    def proves(self, words, condition):
        assert np.all(condition), f"the records contradict {words!r}"
        self.proven |= set(words.split())

    def at(self, step, field="rms"):
        return self.seen.at(*self.site, step, field)

    def now(self, field="rms"):
        return self.at(self.fault.recorded_at, field)

    def lasting(self, field="rms"):
        return self.all.since(*self.site, self.onset, field)

    def own_step(self, which):
        return self.seen.series(*self.site)[0][which]


@dataclasses.dataclass
class Between:
    low: float
    high: float


def octave(cell):
    """Return the bounds of the true median magnitude that a histogram allows."""
    below = np.cumsum(cell.magnitudes)
    slot = np.searchsorted(below, below[-1] / 2)
    return Between(2.0 ** (slot + LOWEST), 2.0 ** (slot + LOWEST + 1))


def faults_in(cell):
    return cell.nans + cell.infs


def peak_numbers(c, peak):
    if peak is None:
        return {}
    site = peak.name, peak.kind
    largest, entry = c.seen.cell(*site, peak.step).largest, c.seen.entry(peak.step)
    named = re.findall(r"(?:example|token|channel) (\d+)", peak.position)
    assert largest.step == peak.step
    if "document" not in peak.position and len(named) == len(largest.index):
        assert sorted(map(int, named)) == sorted(largest.index)
    expected = {"step": peak.step}
    sizes = c.seen.history[site].absmax
    if peak.rise:
        expected["rise"] = sizes[entry] / np.nanmedian(sizes[max(entry - 30, 0) : entry])
    if peak.agreeing:
        places = (c.seen.cell(*one, peak.step).largest for one in c.history)
        rows = [one for one in places if one and one.index and one.step == peak.step]
        expected["agreeing"] = Between(3, len(rows))
    if peak.same_channel:
        last = entry if c.fault.code != "outliers" else len(sizes) - 1
        cells = c.seen.history[site]
        places = [cells[at].largest for at in np.flatnonzero(cells.count[: last + 1])[-30:]]
        channels = [one.index[-1] for one in places if one and one.index]
        expected |= {"same_channel": channels.count(largest.index[-1]), "records": len(channels)}
    if peak.length:
        assert peak.length in largest.shape
        expected |= {"length": peak.length, "usual_length": Between(1, peak.length / 2)}
    return {f"peak_{name}": value for name, value in expected.items()}


# NaN and Inf.


def nan_in_tensor(c):
    f, history = c.fault, c.seen.history
    entry = c.seen.entry(f.step)
    cell, row = history[f.found_in, f.kind][entry], history.table[entry]
    order = history.sites.index((f.found_in, f.kind))
    if history.steps[entry] == history.last_steps[entry]:  # nothing before it had a NaN
        assert not any(row[at].nans for at in range(order) if not history.skipped[entry])
    if getattr(f, "source", None) is not None:
        sources = [site for site in history.sites[:order] if site.name == f.source]
        assert sources and not any(history[site][entry].nans for site in sources)
    assert all(name.startswith(f.name) for name in f.unrecorded_inside)
    for name in (*f.unrecorded_inside, *getattr(f, "unrecorded_sources", ())):
        assert (name, f.kind) not in history or not history[name, f.kind].count[entry]
    weights = {s.name for s in history if s.kind == "weight" and faults_in(history[s][entry])}
    c.proves("all", not getattr(f, "bad_weights", ()) or weights == set(f.bad_weights))
    c.proves("all", not f.skipped or history.skipped[entry:].all())
    if f.kind not in ("activation", "input") and history.steps[entry] == history.last_steps[entry]:
        assert (
            not np.isinf(history.scalars.get("loss", [0] * (entry + 1))[entry])
            or history.skipped[entry]
        )
    expected = {"nans": cell.nans, "infs": cell.infs, "count": cell.count}
    expected["skipped"] = Between(0, len(history.steps))
    return expected | {
        name: getattr(f, name)
        for name in ("origin_rank", "origin_step", "first_at")
        if hasattr(f, name)
    }


nan_in_forward = nan_in_backward = nan_in_parameter = nan_in_tensor


def nan_in_loss(c):
    f, entry = c.fault, c.seen.entry(c.fault.step)
    assert str(c.history.scalars["loss"][entry]) == str(f.value) in ("nan", "inf", "-inf")
    outputs = [c.history[site][entry] for site in c.history if site.kind == "activation"]
    c.proves("all", not any(cell.nans + cell.pos_infs for cell in outputs))
    if f.large_layer is None:
        return {}
    kind = "activation" if f.kind == "scalar" else f.kind
    limit = math.log(65504 if f.exp_limit < 20 else 3.4e38)
    maximum = [
        c.history[s][entry].max
        for s in c.history
        if s.name == f.large_layer and s.kind in (kind, "input")
    ]
    return {
        "maximum": Between(min(maximum), max(maximum)),
        "exp_limit": Between(limit - 0.05, limit + 0.05),
    }


def new_minus_inf(c):
    assert c.now("neg_infs") and not c.all.before(*c.site, c.fault.step, "neg_infs").any()
    return {}


def nan_in_scalar(c):
    assert not np.isfinite(c.history.scalars[c.fault.name][c.seen.entry(c.fault.step)])
    return {}


# The loss.


def loss_rise(c, level_step):
    f, (steps, values) = c.fault, c.seen.series("loss", "scalar")
    step = f.recorded_at
    expected = {
        "now": values[steps == step][0],
        "usual": np.median(values[steps < level_step][-20:]),
    }
    assert expected["now"] > expected["usual"]
    if f.layer:
        past = c.seen.before(f.layer.name, "activation", f.layer.step)[-20:]
        expected |= {
            "layer_step": Between(step - 3, step),
            "layer_now": c.seen.at(f.layer.name, "activation", f.layer.step),
            "layer_usual": Between(past.min(), past.max()),
        }
    return expected


def loss_spike(c):
    f = c.fault
    earlier = c.all.before("loss", "scalar", f.recorded_at)[-100:]
    is_usual = earlier[len(earlier) // 2 :] > (f.now + f.usual) / 2
    assert is_usual.sum() <= max(len(is_usual) / 10, 1), "such values are common in this run"
    return loss_rise(c, f.recorded_at) | peak_numbers(c, f.peak)


def loss_jump(c):
    later = c.all.since("loss", "scalar", c.fault.recorded_at)
    c.proves("stayed", later > c.fault.usual)
    past = c.seen.before("loss", "scalar", c.fault.recorded_at)[-120:]
    spread = Between(np.median(abs(np.diff(past[-20:]))) / 10, np.ptp(past) + 1e-6 * abs(later[0]))
    return loss_rise(c, c.fault.recorded_at) | {"last": later[-1], "spread": spread}


def loss_diverges(c):
    f, later = c.fault, c.all.since("loss", "scalar", c.fault.recorded_at)
    past = c.seen.before("loss", "scalar", f.best_step)[-20:]
    c.proves("since", later > np.quantile(past, 0.5) + (past.max() - past.min()) / 4)
    return loss_rise(c, f.best_step) | {"last": later[-1], "best_step": Between(0, f.step)}


def loss_stalls(c):
    f, (steps, values) = c.fault, c.all.series("loss", "scalar")
    late = values[steps >= f.late_from]
    if f.classes:
        assert abs(late.mean() / math.log(f.classes) - 1) < 0.11
    else:  # no stretch of 20 steps is clearly below the start
        means = np.convolve(values, np.ones(20) / 20, "valid")
        c.proves("since", means.min() > values[:10].mean() - 5 * np.diff(values).std() - 1e-9)
    return {
        "early": values[:10].mean(),
        "late": late.mean(),
        "late_from": f.late_from,
        "classes": f.classes,
    }


# Signals.


def change_with_depth(c):
    f = c.fault
    ends = [c.seen.series(name, f.kind) for name in (f.first_layer, f.last_layer)]
    first, last = (c.seen.at(name, f.kind, f.recorded_at) for name in (f.first_layer, f.last_layer))
    if f.code != "initialization":
        counts = [
            c.seen.at(name, f.kind, f.recorded_at, "count")
            for name in (f.first_layer, f.last_layer)
        ]
        ratio = last / first * (math.sqrt(counts[1] / counts[0]) if f.kind == "gradient" else 1)
        assert (ratio > 1) == (f.code == "exploding") and all(len(steps) for steps, _ in ends)
        later = c.all.history.select(kind=f.kind, steps=(c.onset, None)).table.rms
        later = np.where(later > 0, later, np.nan)[((later > 0).sum(axis=1) >= 3)]
        c.proves("since", np.nanmax(later, axis=1) / np.nanmin(later, axis=1) > 20)
    return {"first": first, "last": last}


explodes_with_depth = vanishes_with_depth = fading_signal = change_with_depth


def explodes_over_time(c):
    f, later = c.fault, c.lasting()
    if f.code == "exploding":
        c.proves("since", (later > 3 * f.first) | (later > 1e3) | (later == 0))
    else:
        c.proves("since", later < f.first / 3)
    steps, values = c.seen.series(*c.site)
    first, last = steps[values > 0][[0, -1]]
    return {"first": c.at(first), "first_step": first, "now": c.at(last), "now_step": last}


vanishes_over_time = explodes_over_time


def sudden_rise(c):
    past = c.seen.before(*c.site, c.fault.recorded_at)[-20:]
    past = np.sort(past[past > 0])
    assert c.now() > 2 * past.max() or c.fault.now < 8 * c.fault.usual
    # The median of an even number of values is taken between their logarithms.
    middle = Between(*past[[max(len(past) // 2 - 2, 0), min(len(past) // 2 + 1, len(past) - 1)]])
    return {"now": c.now(), "usual": middle}


def jump(c):
    later = c.lasting()
    c.proves("stayed", later[later > 0] > 2 * c.fault.usual)
    return sudden_rise(c)


def spike(c):
    later = c.lasting()[1:]
    again = Between(0, (later > c.seen.series(*c.site)[1].min()).sum())
    return sudden_rise(c) | {"later": again} | peak_numbers(c, c.fault.peak)


def uneven_weights(c):
    return {"low": c.at(0, "min"), "high": c.at(0, "max"), "mean": c.at(0, "mean")}


def weak_norm(c):
    f, weight = c.fault, (f"{c.fault.name}.weight".lstrip("."), "weight")
    gain = c.seen.at(*weight, f.recorded_at, "min") if weight in c.history else 1
    assert c.now() < gain / 2
    if f.code == "normalization":
        c.proves("since", c.lasting() < gain / 2)
    return {"size": c.now(), "gain": gain}


norm_output_shrank = weak_norm


def norm_gives_zeros(c):
    f, last = c.fault, c.own_step(-1)
    c.proves("since", c.lasting("zeros") > 0.03)
    expected = {"zeros": c.at(last, "zeros"), "zeros_step": last}
    if f.large_layer is not None:
        expected["largest"] = c.seen.at(f.large_layer, "activation", last, "absmax")
    return expected


def dead(c):
    f, last = c.fault, c.own_step(-1)
    totals = c.history.channels.get(c.site)
    if not f.idle or f.is_all:
        c.proves(
            "since all", c.lasting("zeros") >= (1 if f.is_all else 0.89 if f.zeros >= 0.9 else 1e-9)
        )
    idle = (totals.last_active < last).sum() if totals is not None else 0
    width = len(totals) if totals is not None and len(totals) > 1 else 0
    return {
        "zeros": c.at(last, "zeros"),
        "zeros_step": last,
        "idle": Between(0, idle),
        "width": width,
    }


def saturated(c):
    last, mean, rms = c.own_step(-1), c.lasting("mean"), c.lasting()
    is_tanh = c.seen.series(*c.site, "min")[1].min() < 0 or "Sig" not in str(
        c.history.module_types.get(c.fault.name)
    ) + str(c.history.structure.bases)
    slope = 1 - rms**2 if is_tanh else 4 * (mean - rms**2)
    c.proves("since", slope < 0.2)
    return {"slope": max(slope[-1], 0), "slope_step": last}


def many_zeros(c):
    f, first, last = c.fault, c.own_step(0), c.own_step(-1)
    c.proves("since", c.lasting("zeros") > 0.15)
    expected = {
        "first": c.at(first, "zeros"),
        "first_step": first,
        "now": c.at(last, "zeros"),
        "now_step": last,
    }
    return expected | (
        {} if f.maximum is None else {"maximum": c.seen.at(f.name, "activation", last, "max")}
    )


def input_scale(c):
    return {"low": c.now("min"), "high": c.now("max"), "size": c.now()}


def squashed_output(c):
    mean, rms = (c.seen.series(*c.site, field)[1] for field in ("mean", "rms"))
    assert not c.fault.is_cross_entropy or np.nanmedian(abs(mean) / rms) < 1e-3
    return {}


def softmax_over_batch(c):
    return {"examples": round(1 / c.now("mean"))}


def wrong_mode(c):
    assert c.fault.name in c.history.structure.mode_layers
    return {}


trains_in_eval_mode = evaluated_in_train_mode = wrong_mode
whole_model_in_eval_mode = forward_without_backward = wrong_mode


def recomputation_differs(c):
    return {"first": c.seen.at(c.fault.name, "activation", c.fault.step), "second": c.now()}


def growing_attention(c):
    f, first, last = c.fault, c.own_step(0), c.own_step(-1)
    entropy = f"{f.name}[entropy]", f.kind
    c.proves(
        "since",
        (c.lasting("absmax") > 2 * f.first)
        | (c.all.since(*entropy, c.onset, "mean") < f.first_entropy / 2),
    )
    return {
        "first_step": first,
        "now_step": last,
        "first": c.at(first, "absmax"),
        "now": c.at(last, "absmax"),
        "first_entropy": c.seen.at(*entropy, first, "mean"),
        "entropy": c.seen.at(*entropy, last, "mean"),
    }


def sharp_attention(c):
    rows = c.seen.cell(f"{c.fault.name}[entropy]", c.fault.kind, c.fault.step)
    return {
        "entropy": rows.mean,
        "max_entropy": math.log(c.now("count") / rows.count),
        "first": c.now("absmax"),
    }


def starving_experts(c):
    f = c.fault
    tokens, steps = c.all.history.tokens_per_expert[f.name], c.all.history.steps
    later = tokens[(steps >= c.onset) & tokens.any(axis=1)]
    c.proves("since", later[:, f.starved].mean(axis=1) < 0.5 * later.mean(axis=1))
    counted = c.seen.history.tokens_per_expert[f.name][c.seen.history.steps >= f.counted_from].sum(
        axis=0
    )
    return {
        "experts": tokens.shape[1],
        "share": counted[list(f.starved)].sum() / counted.sum(),
        "counted_from": f.counted_from,
    }


def odd_block(c):
    f = c.fault
    own, peers = (
        octave(c.seen.cell(*c.site, f.size_step)),
        [octave(c.seen.cell(name, f.kind, f.size_step)) for name in f.peers],
    )
    steps, sizes = c.all.series(*c.site)
    others = np.median([c.all.series(name, f.kind)[1] for name in f.peers], axis=0)
    ratios = (sizes / others)[steps >= c.onset]
    c.proves("since", ratios > 1.5 if f.size > f.usual else ratios < 1 / 1.5)
    usual = Between(np.median([one.low for one in peers]), np.median([one.high for one in peers]))
    return {"size": own, "usual": usual, "size_step": f.size_step}


def outlying_rank(c):
    return {"factor": c.history.odd_ranks[c.fault.rank].factor}


def replica_drift(c):
    weights = {site.name for site in c.history if site.kind == "weight"}
    c.proves("all", not c.fault.is_everywhere or weights <= c.history.drift.keys())
    return {"gap": c.history.drift[c.fault.name].largest_gap}


# Gradients, rates, weights and updates.


def discarded_gradients(c):
    wasted, used = c.lasting(), c.all.since("backward_passes", "scalar", c.onset)
    c.proves("since", wasted > 0)
    return {"wasted": round(wasted[-1]), "made": round(wasted[-1]) + round(used[-1])}


def stale_gradients(c):
    steps, values = c.seen.series(*c.site)
    return {"first": values[0], "most": values.max(), "most_step": steps[values.argmax()]}


def lost_gradients(c):
    before = c.seen.before(*c.site, c.fault.step)
    before = before[-1] if len(before) else c.now()
    c.proves("since", c.lasting() < max(before, 1))
    return {"before": round(before), "now": round(c.lasting().max())}


def zero_gradients(c):
    f, expected = c.fault, {}
    sites = [s for s in c.history if s.kind == f.kind] if f.is_everywhere else [c.site]
    c.proves("since every", [not c.all.since(*site, c.onset, "absmax").any() for site in sites])
    if f.negative_layer is not None:
        tops = c.all.since(f.negative_layer, "activation", f.steps[1], "max")
        c.proves("all", tops < 0)
        expected["maximum"] = Between(tops.min(), tops.max())
    if f.loss is not None:
        losses = c.all.series("loss", "scalar")[1][-10:]
        assert np.allclose(losses, f.loss, rtol=1e-6)
        expected["loss"] = losses[-1]
    return expected


def pinned_norm(c):
    values = c.seen.series(*c.site)[1]
    assert np.isclose(values, c.fault.norm, rtol=0.01).mean() >= 0.45
    return {"norm": Between(values.min(), values.max())}


def constant_loss(c):
    c.proves("since", np.isclose(c.lasting(), c.fault.loss, rtol=1e-6))
    return {"loss": c.lasting()[-1]}


def collapsed_output(c):
    step, (steps, deviations) = c.fault.now_step, c.all.series(*c.site, "std")
    is_exact = np.isin(steps, c.all.history.steps[c.all.history.steps == c.all.history.last_steps])
    scale = np.fmax(deviations[0], abs(c.all.series(*c.site, "mean")[1]))
    c.proves("since every", (deviations < 0.25 * scale)[(steps >= c.onset) & is_exact])
    c.proves("first", np.isclose(c.fault.first_deviation, deviations[0]))
    return {
        "mean": c.at(step, "mean"),
        "deviation": c.at(step, "std"),
        "first_deviation": deviations[0],
        "loss": c.seen.at("loss", "scalar", step),
        "now_step": step,
    }


def repeated_input(c):
    fields = [c.seen.series(*c.site, field)[1] for field in ("mean", "std", "min", "max")]
    rows = [row for row in zip(*fields, strict=True) if row[1] > 0]
    return {
        "records": Between(20, len(rows)),
        "distinct": Between(len(set(rows)) * 0.8, len(rows) * 0.6),
    }


def frozen_statistics(c):
    c.proves("since", [len(set(c.lasting(field))) == 1 for field in ("mean", "min", "max")])
    return {}


def never_ran(c):
    c.proves("never", [site.name != c.fault.name for site in c.all.history])
    return {}


def no_gradient(c):
    assert c.site not in c.all.history and (c.fault.name, "activation") in c.history
    return {}


def left_in_eval_mode(c):
    return {"last": c.history.last_steps[-1], "until": c.history.last_eval_backward}


def unread_files(c):
    assert c.fault.files == c.history.unread
    return {}


def state_reset(c):
    return {
        "before": c.seen.before(*c.site, c.fault.recorded_at, "mean")[-1],
        "after": c.now("mean"),
    }


def updates_changed_at_resume(c):
    step = c.fault.recorded_at
    assert step in c.history.about["resumed_at"]
    sites = [site for site in c.history if site.kind == "update"]
    with np.errstate(all="ignore"):
        ratios = [
            c.seen.at(*site, step) / np.median(c.seen.before(*site, step)[-5:]) for site in sites
        ]
    return {"factor": np.nanmedian(ratios)}


def rate_changed_at_resume(c):
    f = c.fault
    assert f.same_as is None or c.seen.at(f.same_as, "scalar", f.step) == f.after
    return {"before": c.seen.before(*c.site, f.step)[-1], "after": c.now()}


def rate_leapt(c):
    c.proves("all", c.all.before(*c.site, c.fault.step) < c.fault.after / 10)
    return rate_changed_at_resume(c)


def weight_changed(c):
    f, field = c.fault, "mean" if c.fault.is_mean else "rms"
    later = Between(0, len(c.lasting()) - 1)
    return {
        "before": c.seen.before(*c.site, f.recorded_at, field)[-1],
        "after": c.now(field),
        "later": later,
    }


def weight_drift(c):
    f, (steps, losses) = c.fault, c.seen.series("loss", "scalar")
    losses = losses[(steps >= f.step) & (steps <= f.last_step)]
    changes = np.diff(c.all.since(*c.site, f.step)) * (f.last - f.first)
    c.proves("since", (changes > 0).mean() > 0.8)
    groups = [group for one in c.history.about.get("optimizers", ()) for group in one["groups"]]
    return {
        "first": c.now(),
        "last": c.at(f.last_step),
        "last_step": c.own_step(-1),
        "early_loss": losses[: len(losses) // 3].mean(),
        "late_loss": losses[::-1][: len(losses) // 3].mean(),
        "weight_decay": max([group.get("weight_decay", 0) for group in groups], default=0),
    }


def rate_vanished(c):
    steps, rates = c.all.rates()
    c.proves("since", rates[steps >= c.onset] <= c.fault.now)
    return {"peak": rates.max(), "now": Between(0, rates.max() / 1e4)}


def updates_stopped(c):
    sites = [site for site in c.history if site.kind == "update"]
    c.proves("since every", [not c.all.since(*site, c.onset, "absmax").any() for site in sites])
    return {"rate": next(iter(c.seen.rates()[1][::-1]), None)}


def never_moved(c):
    name, known = c.fault.name, c.history.structure.parameters.get(c.fault.name)
    if (name, "update") in c.history:
        c.proves("never", not c.all.series(name, "update", "absmax")[1].any())
    elif (name, "weight") in c.history:
        c.proves(
            "never",
            [np.ptp(c.all.series(name, "weight", field)[1]) == 0 for field in ("min", "max")],
        )
    else:
        c.proves("never", not known.moves)
    return {}


def large_updates(c):
    f, (steps, rates) = c.fault, c.seen.rates()
    rate = next(iter(rates[steps == f.recorded_at]), None)
    size = c.seen.at(f.name, "weight", f.recorded_at)
    return {"ratio": Between(0, rate / size) if f.is_estimate else c.now() / size, "rate": rate}


small_updates = large_updates


def rounded_away(c):
    return {"share": c.at(c.own_step(-1), "zeros"), "share_step": c.own_step(-1)}


def format_would_lose(c):
    f, total = c.fault, c.seen.history[c.site].total()
    if f.format != "float16":  # the scale differs by record
        return {"percent": Between(0, 100)}
    tops, counts = 2.0 ** (np.arange(64) + LOWEST + 1), total.magnitudes
    low = counts[tops <= 2.0**-25] if f.fate == "underflow" else counts[tops > 2 * 65504]
    high = counts[tops <= 2.0**-24] if f.fate == "underflow" else counts[tops > 65504]
    return {"percent": Between(90 * low.sum() / counts.sum(), 110 * high.sum() / counts.sum())}


def no_loss_scale(c):
    total = c.seen.history[c.site].total()
    return {"size": octave(total), "zeros": total.zeros / total.count}


def massive_activations(c):
    total = c.seen.history[c.site].total()
    return {"most": total.absmax, "size": octave(total)} | peak_numbers(c, c.fault.peak)


def outlier_channel(c):
    rms = c.history.channels[c.site].rms
    return {"channel": np.nanargmax(rms), "factor": np.nanmax(rms) / np.median(rms[rms > 0])}


def checker_for(rule):
    return globals()[re.sub(r"(?<!^)(?=[A-Z])", "_", rule.__name__).lower()]


def check(fault, history, everything=None):
    """Raise AssertionError unless the records back every number and claim of one occurrence."""
    c = Check(fault, history, history if everything is None else everything)
    with np.errstate(all="ignore"):
        expected = checker_for(type(fault))(c)
    for name, value in own_numbers(fault).items():
        assert name in expected, f"nothing checks {name}"
        want = (
            expected[name]
            if isinstance(expected[name], Between)
            else Between(*[expected[name]] * 2)
        )
        slack = 1e-6 * max(abs(want.low), abs(want.high)) + 1e-300
        assert want.low - slack <= value <= want.high + slack, f"{name} is {value}, not {want}"
    say = fault._phrases(history)
    text = " ".join([fault.headline(say), *fault.evidence(say)]).replace(say.name, "")
    claims = {"since" if word.startswith("from") else word for word in re.findall(CLAIMS, text)}
    assert claims <= c.proven, f"nothing proves {claims - c.proven}"


@contextlib.contextmanager
def installed():
    """Check every finding that is made in this block, and add the false ones to `failures`."""
    finding, write, rewind, judge = Rule.finding, Alerts.write, Alerts.rewind, Alerts._run_rules

    def checked_finding(fault, history):
        made = finding(fault, history)
        parts = [one for one in getattr(_live, "parts", ()) if one.mode == history.mode]
        for one in filter(None, (fault, fault.cause, fault.effect)):
            try:
                assert len(made.headline) <= 100 and not re.search(
                    r"\de\+|\b(nan|inf)\b", made.headline + "".join(made.details)
                )
                check(one, history, merge(parts) if parts else None)
            except Exception as error:
                failures.append(f"{type(one).__name__}: {error!r}, in\n{made}")
        checked.setdefault(type(fault), str(made))
        return made

    def keeping_write(alerts, history):
        vars(alerts).setdefault("all_parts", []).append(history)
        write(alerts, history)

    def keeping_rewind(alerts, position):
        rewind(alerts, position)
        parts = vars(alerts).get("all_parts", [])
        parts[:] = [one.take(one.last_steps < position.step) for one in parts]

    def judge_with_all_parts(alerts, is_last=False):
        _live.parts = vars(alerts).get("all_parts", ())
        try:
            judge(alerts, is_last)
        finally:
            _live.parts = ()

    Rule.finding, Alerts.write = checked_finding, keeping_write
    Alerts.rewind, Alerts._run_rules = keeping_rewind, judge_with_all_parts
    try:
        yield failures
    finally:
        Rule.finding, Alerts.write, Alerts.rewind, Alerts._run_rules = finding, write, rewind, judge


def replayed_alerts(history, steps=4):
    """Return the alerts that a monitor gives if it gets a history a few steps at a time."""
    alerts = Alerts(lambda finding: None, layerscope.Thresholds(), 0, None, lambda: None)
    found = []
    alerts.listeners[:] = [found.append]
    for start in range(0, len(history.steps), steps):
        alerts.write(history.take(np.arange(len(history.steps)) // steps == start // steps))
    alerts.close()
    return found
