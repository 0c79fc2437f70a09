"""The words of every rule are in wording.txt. LAYERSCOPE_UPDATE_WORDING=1 rewrites that file."""

import dataclasses
import io
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import layerscope
from layerscope.analysis.diagnosis import rule
from layerscope.analysis.diagnosis.rules.loss import MovedLayer
from layerscope.analysis.diagnosis.rules.table import RULES
from layerscope.analysis.diagnosis.whereabouts import Peak
from layerscope.notices import coloured
from tests.analysis import checker
from tests.analysis.synthetic import faults_of

SNAPSHOT = Path(__file__).with_name("wording.txt")
UNCHECKED_FINDING = rule.Rule.finding  # these numbers are made up, so the checker must not see them
OUTPUT, GRADIENT = ("blocks.2.up", "activation"), ("blocks.2.up", "gradient")
NORM, ACT, DROP = (("blocks.2." + name, "activation") for name in ("norm", "act", "drop"))
WEIGHT, UPDATE, LOSS = (
    ("blocks.2.up.weight", "weight"),
    ("blocks.2.up.weight", "update"),
    ("loss", "scalar"),
)
PEAK = Peak("blocks.2.up", "activation", "in example 5, token 117, channel 3", 150, 140, 6)
NAN = {"found_in": "blocks.2.up", "nans": 64, "count": 4096}
DEPTH = {"first_layer": "blocks.0.up", "last_layer": "blocks.9.up", "began_sound": True}
SPAN = {"first_step": 0, "now_step": 199}
START = {"step": 0, "steps": (0, 0)}

EXAMPLES = {
    "ReplicaDrift": (WEIGHT, {"rank": 1, "gap": 0.012, "is_everywhere": True}),
    "OutlyingRank": (OUTPUT, {"rank": 2, "factor": 50.2, "other_ranks": ()}),
    "InputScale": (
        ("blocks.2.up", "input"),
        START | {"low": 0, "high": 255, "size": 78.1, "is_tiny": False},
    ),
    "StateReset": (
        ("blocks.2.up.weight[exp_avg_sq]", "optimizer_state"),
        {"before": 3.1e-6, "after": 4.2e-9},
    ),
    "UpdatesChangedAtResume": (UPDATE, {"factor": 4.7}),
    "RateChangedAtResume": (
        ("lr", "scalar"),
        {"before": 2e-5, "after": 1e-3, "has_other_groups": False},
    ),
    "RateLeapt": (
        ("lr_1", "scalar"),
        {"before": 1e-5, "after": 3e-3, "has_other_groups": True, "same_as": "lr"},
    ),
    "StaleGradients": (
        ("blocks.2.up.weight", "weight_gradient"),
        START | {"first": 0.012, "most": 0.95, "most_step": 192},
    ),
    "DiscardedGradients": (LOSS, {"wasted": 3, "made": 4}),
    "TrainsInEvalMode": (DROP, {"layer_type": "Dropout"}),
    "EvaluatedInTrainMode": (DROP, {"layer_type": "Dropout"}),
    "WholeModelInEvalMode": (DROP, START | {"layer_type": "Dropout"}),
    "ForwardWithoutBackward": (DROP, {"layer_type": "Dropout"}),
    "RecomputationDiffers": (DROP, {"first": 1.0512, "second": 1.0633}),
    "SquashedOutput": (
        ("head", "gradient"),
        START | {"layer_type": "Softmax", "is_cross_entropy": True},
    ),
    "SoftmaxOverBatch": (("head", "activation"), START | {"examples": 32}),
    "WeightChanged": (
        WEIGHT,
        {
            "before": 0.072,
            "after": 14.4,
            "is_mean": False,
            "is_proven": True,
            "later": 0,
            "dating": rule.Dating("blocks.2", 160),
        },
    ),
    "NormOutputShrank": (NORM, {"size": 0.06, "gain": 0.97}),
    "NormGivesZeros": (
        NORM,
        {"zeros": 0.19, "zeros_step": 199, "large_layer": "blocks.1", "largest": 412.0},
    ),
    "NeverRan": (OUTPUT, START),
    "NoGradient": (GRADIENT, START | {"also": ("blocks.1.up", "blocks.0.up")}),
    "LeftInEvalMode": (OUTPUT, {"last": 149, "until": 400}),
    "LostGradients": (LOSS, {"before": 48, "now": 2, "is_frozen": False}),
    "ZeroGradients": (
        GRADIENT,
        {"is_everywhere": True, "negative_layer": "blocks.2.up", "maximum": -0.31},
    ),
    "PinnedNorm": (LOSS, {"norm": 1 / 65536, "is_clipped_while_scaled": True}),
    "ConstantLoss": (LOSS, {"loss": 0.693147}),
    "CollapsedOutput": (
        OUTPUT,
        {"mean": 52.3, "deviation": 0.34, "first_deviation": 4.1, "loss": 211.0, "now_step": 199},
    ),
    "RepeatedInput": (("blocks.2.up", "input"), {"records": 80, "distinct": 40}),
    "FrozenStatistics": (("stem.bn.running_var", "buffer"), START),
    "ExplodesWithDepth": (OUTPUT, DEPTH | {"first": 1.1, "last": 48000.0}),
    "ExplodesOverTime": (OUTPUT, SPAN | {"first": 0.58, "now": 2.1e6, "steps": (145, 150)}),
    "VanishesWithDepth": (
        OUTPUT,
        DEPTH | START | {"first": 1.1, "last": 3e-7, "began_sound": False},
    ),
    "VanishesOverTime": (OUTPUT, SPAN | {"first": 0.58, "now": 2.1e-5}),
    "Saturated": (
        ("blocks.2.gate", "activation"),
        {"slope": 0.021, "slope_step": 199, "began_sound": True},
    ),
    "Dead": (
        ACT,
        {
            "severity": "error",
            "zeros": 1,
            "zeros_step": 199,
            "is_all": True,
            "idle": 0,
            "width": 0,
            "is_rectifier": True,
        },
    ),
    "Jump": (OUTPUT, {"now": 37.2, "usual": 1.2}),
    "Spike": (
        OUTPUT,
        {
            "now": 37.2,
            "usual": 1.2,
            "later": 2,
            "is_from_few_values": False,
            "peak": PEAK,
            "example": (0, 5),
        },
    ),
    "WeakNorm": (NORM, START | {"size": 0.075, "gain": 1}),
    "FadingSignal": (OUTPUT, DEPTH | START | {"first": 0.57, "last": 0.0011}),
    "UnevenWeights": (
        WEIGHT,
        START | {"low": 0.0001, "high": 0.999, "mean": 0.5, "is_shifted": True},
    ),
    "RateVanished": (("lr", "scalar"), {"peak": 1e-3, "now": 0}),
    "UpdatesStopped": (UPDATE, {"rate": 1e-3, "is_frozen": True}),
    "NeverMoved": (WEIGHT, START | {"reason": "not held"}),
    "LargeUpdates": (UPDATE, START | {"ratio": 0.55, "rate": 0.1, "is_estimate": True}),
    "SmallUpdates": (UPDATE, START | {"ratio": 2e-7, "rate": 1e-8, "is_estimate": False}),
    "RoundedAway": (UPDATE, START | {"dtype": "bfloat16", "share": 0.97, "share_step": 199}),
    "OddBlock": (
        OUTPUT,
        {
            "peers": tuple("abcde"),
            "size": 12.1,
            "usual": 0.063,
            "size_step": 199,
            "began_sound": True,
        },
    ),
    "GrowingAttention": (
        ("blocks.2.attention", "attention"),
        SPAN | {"first": 2.1, "now": 310.0, "first_entropy": 3.9, "entropy": 0.08},
    ),
    "SharpAttention": (
        ("blocks.2.attention", "attention"),
        START | {"entropy": 0.2, "max_entropy": 4.2, "first": 96.0},
    ),
    "StarvingExperts": (
        ("blocks.2.router", "routing"),
        {"starved": (1, 2, 5, 7), "experts": 8, "share": 0.004, "counted_from": 160},
    ),
    "NanInForward": (
        ("blocks.2", "activation"),
        NAN
        | {
            "found_in": "blocks.2",
            "source": "blocks.1",
            "is_fed_by_source": True,
            "layer_type": "Block",
        }
        | {
            "unrecorded_sources": (),
            "bad_weights": (),
            "position": "in example 3, token 0, channel 0",
        }
        | dict.fromkeys(
            ["has_finite_weights", "fills_columns", "fills_rows", "overflows_float16"], False
        )
        | {"unrecorded_inside": ("blocks.2.norm", "blocks.2.up", "blocks.2.act", "blocks.2.drop")},
    ),
    "NanInLoss": (
        OUTPUT,
        {
            "value": float("inf"),
            "has_outputs": True,
            "has_all_outputs": True,
            "large_layer": "blocks.2.up",
            "maximum": 120.6,
            "exp_limit": 88.7,
        },
    ),
    "NanInBackward": (
        GRADIENT,
        NAN | {"source": "blocks.2.act", "is_in_source": False, "has_finite_loss": True},
    ),
    "NanInParameter": (WEIGHT, NAN | {"found_in": WEIGHT[0], "has_half_adam": True}),
    "NewMinusInf": (OUTPUT, {}),
    "NanInScalar": (("z_loss", "scalar"), {"value": float("nan")}),
    "FormatWouldLose": (
        GRADIENT,
        START | {"format": "float16", "fate": "underflow", "percent": 31.2},
    ),
    "NoLossScale": (GRADIENT, START | {"size": 1.2e-7, "zeros": 0.42}),
    "ManyZeros": (OUTPUT, SPAN | {"first": 0, "now": 0.62, "maximum": None}),
    "WeightDrift": (
        WEIGHT,
        {
            "first": 0.052,
            "last": 0.011,
            "last_step": 199,
            "early_loss": 2.11,
            "late_loss": 2.14,
            "weight_decay": 3,
        },
    ),
    "LossSpike": (LOSS, {"now": 7.5, "usual": 3.01, "saw_layers": True}),
    "LossJump": (LOSS, {"now": -4.955, "usual": -5.0002, "last": -4.9553, "spread": 3e-4}),
    "LossDiverges": (
        OUTPUT,
        {
            "now": 2.2,
            "usual": 0.21,
            "last": 46840.0,
            "best_step": 141,
            "layer": MovedLayer("blocks.2.up", 149, 1.2, 9.4),
        },
    ),
    "LossStalls": (LOSS, {"early": 2.31, "late": 2.3, "late_from": 150, "classes": 10}),
    "MassiveActivations": (OUTPUT, START | {"most": 3012.4, "size": 0.41, "peak": None}),
    "OutlierChannel": (OUTPUT, START | {"channel": 447, "factor": 38.0}),
    "UnreadFiles": (("a.parquet", "file"), START | {"files": ("a.parquet",)}),
}


@pytest.fixture(scope="module")
def history():
    types = {"": "Block", ".up": "Linear", ".norm": "RMSNorm", ".act": "ReLU", ".drop": "Dropout"}
    types |= {".gate": "Tanh", ".attention": "Attention", ".router": "Router"}
    types = {f"blocks.2{name}": layer for name, layer in types.items()} | {"head": "Softmax"}
    with layerscope.watch(model := nn.Identity()) as monitor:
        for _ in range(200):
            model(torch.ones(1))
            monitor.step()
    return dataclasses.replace(monitor.history(), module_types=types)


def example(one, history, name=None):
    site, fields = EXAMPLES[one.__name__]
    fields = {"step": 150, "steps": (150, 150), "judged": (0, 199)} | fields
    return UNCHECKED_FINDING(one(name=name or site[0], kind=site[1], **fields), history)


def test_the_words_of_every_rule(history):
    text = "".join(f"{example(one, history)}\n\n" for one in RULES)
    if os.environ.get("LAYERSCOPE_UPDATE_WORDING"):
        SNAPSHOT.write_text(text, "utf-8")
    assert text == SNAPSHOT.read_text("utf-8")


@pytest.mark.parametrize("one", RULES, ids=lambda one: one.__name__)
def test_a_rule_has_a_checker_and_a_headline_that_fits_any_name(one, history):
    assert callable(checker.checker_for(one))
    if one.__name__ not in ("RateLeapt", "RateChangedAtResume"):  # whose names are our own
        finding = example(one, history, name := "model." * 30 + "last")
        assert len(finding.headline) <= 100 and finding.message.startswith(finding.headline)
        assert name in finding.message or "last" not in finding.headline


def test_the_table_lists_every_rule():
    def leaves(base):
        for one in base.__subclasses__():
            yield from [one] * (one.headline is not rule.Rule.headline)
            yield from leaves(one)

    assert set(leaves(rule.Rule)) == set(RULES)


@pytest.mark.parametrize("change", [{"zeros": 0.9}, {"steps": (3, 3), "step": 3}])
def test_the_checker_catches_a_false_number_and_a_false_claim(change):
    with layerscope.watch(model := nn.ReLU()) as monitor:
        for step in range(20):
            model(torch.ones(4) - 5 * (step >= 10))
            monitor.step()
    (fault,) = faults_of(history := monitor.history())
    checker.check(fault, history)
    with pytest.raises(AssertionError):
        checker.check(dataclasses.replace(fault, **change), history)


def test_only_a_terminal_gets_colour(history, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    text = str(example(RULES[0], history))
    assert coloured(text, Terminal()).startswith("\x1b[1;31merror [replica_drift]\x1b[0m The")
    assert coloured(text, io.StringIO()) == text
    monkeypatch.setenv("NO_COLOR", "1")
    assert coloured(text, Terminal()) == text


def test_a_finding_of_an_earlier_release_gets_a_headline():
    finding = layerscope.Finding("dead", "error", "1", "activation", 3, "1 is dead. Try this.")
    assert (finding.headline, finding.advice) == ("1 is dead", None) and "Try this." in str(finding)
