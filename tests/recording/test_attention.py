"""The references are whole attention matrices, from torch's own module or written out."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import layerscope
from benchmarks.bugs import recipes

ROWS = [1, 4, 6, 9, 11, 14, 16, 19]  # of 20


def entropy_of(weights):
    return torch.special.entr(weights[..., ROWS, :]).sum(-1)


def assert_holds(summary, values):
    values = values.detach()[values.isfinite()]
    summary = summary.total()
    assert summary.count == values.numel()
    found = summary.mean, summary.std, summary.max
    np.testing.assert_allclose(found, [values.mean(), values.std(), values.max()], 1e-4, 1e-5)


class Fused(nn.Module):
    def forward(self, q, k, **options):
        return functional.scaled_dot_product_attention(q, k, k, **options)


HIDDEN = torch.rand(20, 20, generator=torch.Generator().manual_seed(0)) < 0.3
CASES = {
    "plain": ({}, torch.zeros(20, 20, dtype=bool)),
    "causal": ({"is_causal": True, "scale": 0.7}, torch.ones(20, 20, dtype=bool).triu(1)),
    "boolean": ({"attn_mask": ~HIDDEN}, HIDDEN),
    "added": ({"attn_mask": HIDDEN * torch.finfo().min}, HIDDEN),
    "grouped": ({"enable_gqa": True, "attn_mask": ~HIDDEN[:1]}, HIDDEN[:1]),
}


@pytest.mark.parametrize("way", ["eager", "checkpointed", "compiled"])
@pytest.mark.parametrize("case", CASES)
def test_fused_attention(case, way):
    (options, hidden), model = CASES[case], Fused()
    q = torch.randn(2, 4, 20, 8, requires_grad=True)
    k = torch.randn(2, 2 if case == "grouped" else 4, 20, 8)
    call = {
        "eager": model,
        "checkpointed": lambda *x, **options: checkpoint(model, *x, use_reentrant=False, **options),
        "compiled": torch.compile(
            nn.Module.__call__.__get__(model), fullgraph=True, backend="aot_eager"
        ),
    }[way]
    with layerscope.watch(model, kinds="attention") as monitor:
        call(q, k, **options).sum().backward()
    logits = q @ k.repeat_interleave(4 // k.shape[1], 1).mT * options.get("scale", 8**-0.5)
    logits = logits.masked_fill(hidden, -torch.inf)
    assert_holds(monitor.history()["", "attention"], logits[..., ROWS, :])
    assert_holds(monitor.history()["[entropy]", "attention"], entropy_of(logits.softmax(-1)))


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "kdim": 6, "vdim": 6}, {"add_bias_kv": True}]
)
def test_multihead_attention(options):
    model = nn.MultiheadAttention(8, 2, **options)
    q, k = torch.randn(20, 3, 8), torch.randn(20, 3, model.kdim)
    q, k = (x.transpose(0, 1) if model.batch_first else x for x in (q, k))
    with layerscope.watch(model, kinds=["attention", "activation"]) as monitor:
        _, weights = model(q, k, k, HIDDEN[:3], attn_mask=HIDDEN, average_attn_weights=False)
    history = monitor.history()
    assert_holds(history["[entropy]", "attention"], entropy_of(weights))
    assert history["", "attention"].count == (weights[..., ROWS, :] > 0).sum().item()
    assert ("", "activation") in history


def test_no_mode_is_left_on_after_ctrl_c():
    class InterruptedAttention(nn.Module):
        def forward(self):
            raise KeyboardInterrupt

    model = InterruptedAttention()
    with layerscope.watch(model, kinds="attention"), pytest.raises(KeyboardInterrupt):
        model()
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_mixtral_is_counted_and_undisturbed():
    model, tokens, chosen = recipes.mixtral(), recipes.text()[0], []
    want = model(tokens).logits
    model.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, a: chosen.append(a[1]))
    with layerscope.watch(model, kinds=["attention", "routing"]) as monitor:
        assert torch.equal(model(tokens).logits, want)
    history = monitor.history()
    counted = history.tokens_per_expert["model.layers.1.mlp.gate"]
    assert counted.tolist() == [chosen[0].flatten().bincount(minlength=8).tolist()]
    assert history["model.layers.1.mlp.gate", "routing"].max == counted.max()
    assert history["model.layers.0.self_attn", "attention"].count == 16 * 4 * sum(range(2, 17, 2))


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, 70)

    def forward(self, x):
        return self.router(x).argmax(-1)


def test_a_router_of_ones_own_in_compiled_blocks():
    model, x = nn.ModuleList(Switch() for _ in range(10)), torch.randn(500, 4)
    for block in model:
        block.compile(fullgraph=True, backend="aot_eager")
    with layerscope.watch(model, kinds="routing") as monitor:
        chosen = [block(x) for block in model for _ in range(2)]
    counted = monitor.history().tokens_per_expert["9"]
    assert counted.tolist() == [(2 * chosen[-1].bincount(minlength=70)).tolist()]


def test_a_compiled_llama_gives_the_same():
    model, tokens, found = recipes.llama(), recipes.text()[0], []
    for call in (model, torch.compile(model, fullgraph=True)):
        with layerscope.watch(model, kinds="attention") as monitor:
            call(tokens).logits.sum().backward()
        found.append(monitor.history()["model.layers.1.self_attn", "attention"])
    assert found[0].count == found[1].count
    np.testing.assert_allclose(found[0].std, found[1].std, rtol=1e-4)


def test_a_parametrized_weight_is_not_computed_again():
    def output():
        torch.manual_seed(0)
        return layer(x, x, x)[0]

    layer, x = nn.MultiheadAttention(8, 2), torch.randn(5, 2, 8)
    nn.utils.parametrize.register_parametrization(layer, "in_proj_weight", nn.Dropout(0.5))
    plain = output()
    with layerscope.watch(layer, kinds=["attention"]), pytest.warns(match="parametrized"):
        assert torch.equal(output(), plain)


def test_a_capacity_limit_is_no_choice_of_experts():
    class Router(nn.Module):
        def forward(self, scores):
            return scores.topk(1, -1), scores.topk(8, dim=0)

    model, scores = nn.Sequential(Router()), torch.randn(50, 4)
    with layerscope.watch(model, kinds=["routing"]) as monitor:
        model[0](scores)
    assert (
        monitor.history().tokens_per_expert["0"][0].tolist() == scores.argmax(1).bincount().tolist()
    )
