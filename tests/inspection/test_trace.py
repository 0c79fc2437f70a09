import collections
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

from layerscope import trace
from tests.inspection.test_attach_hook import no_hooks
from tests.recording.plain_hooks import Wired
from tests.recording.test_pretrained import distilgpt2, resnet50


def add_in_place(m, x):
    y = m.a(x)
    y += m.b(x)
    return m.c(y)


def through_a_view(m, x):
    y = m.a(x)
    y[:, :2].mul_(m.b(x)[:, :2])
    return m.c(y)


def halves_of_a_buffer(m, x):
    buffer = torch.zeros_like(m.relu(x)).repeat(1, 2)
    buffer[:, :4], buffer[:, 4:] = m.a(x), m.b(x)
    return m.c(buffer[:, 4:])


def result_dropped(m, x):
    y = m.a(x)
    m.relu(y.view(-1))
    return m.c(y)


def around_an_identity(m, x):
    y = m.a(x)
    return m.b(m.same(y)) + m.c(y)


def overwritten(m, x):
    y = m.a(x)
    y.copy_(m.b(x))
    return m.c(y)


WIRINGS = [
    (lambda m, x: m.c(functional.gelu(m.a(x)).T.reshape(4, 3).T * 2), ["a"]),
    (lambda m, x: m.c(m.a(x) + m.b(m.a(x))), ["a", "b"]),
    (lambda m, x: m.c(torch.cat([m.a(x), m.b(x)]).detach()), ["a", "b"]),
    (lambda m, x: m.c(m.b(x) if m.a(x).abs().sum() > 0 else x), ["b"]),
    (lambda m, x: m.c(m.relu(m.a(x))), ["relu"]),
    (lambda m, x: m.c(m.b(x).type_as(m.a(x)).view_as(m.a(x))), ["b"]),
    (add_in_place, ["a", "b"]),
    (through_a_view, ["a", "b"]),
    (halves_of_a_buffer, ["b"]),
    (result_dropped, ["relu"]),
    (around_an_identity, ["a"]),
    (overwritten, ["b"]),
]


def wired(wiring):
    return Wired(
        wiring, **{name: nn.Linear(4, 4) for name in "abc"}, relu=nn.ReLU(True), same=nn.Identity()
    )


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("wiring", "sources"), WIRINGS)
def test_what_feeds_c(wiring, sources, context):
    with context():
        graph = trace(wired(wiring), torch.randn(3, 4))
    assert graph.sources("c") == sources
    assert all("c" in graph.targets(source) for source in sources)


def test_a_module_called_twice_is_two_nodes():
    graph = trace(wired(lambda m, x: m.c(m.a(m.b(m.a(x))))), x=torch.ones(4))
    assert [(node.name, node.call) for node in graph.nodes] == [
        ("a", 0),
        ("b", 0),
        ("a", 1),
        ("c", 0),
    ]
    assert (graph.targets("a"), graph.targets("a", 1), graph.sources("a", 0)) == (
        ["b", "c"],
        ["c"],
        [],
    )
    assert str(graph).splitlines()[-1].split() == [
        "c",
        "Linear",
        "float32[4]",
        "float32[4]",
        "a",
        "#1",
    ]
    with pytest.raises(KeyError, match="not in the graph"):
        graph.sources("relu")


def test_attention_counts_as_a_leaf():
    graph = trace(nn.TransformerEncoderLayer(4, 1, 8), torch.ones(3, 4))
    assert graph.sources("dropout1") == ["self_attn"]
    assert graph.sources("norm2") == ["norm1", "dropout2"]


def test_it_leaves_everything_as_it_was():
    model, x, outputs = (
        nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)),
        torch.randn(3, 4),
        [],
    )
    state, random = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    with model[1].register_forward_hook(lambda m, i, out: outputs.append(weakref.ref(out))):
        graph = trace(model, x)
    with pytest.raises(RuntimeError, match="running_mean"):
        trace(model, torch.ones(3, 5))
    gc.collect()
    assert (outputs[0](), len(graph.nodes), no_hooks(model)) == (None, 3, True)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


def test_exports_escape_names():
    name = 'a"];\\ <b>-->`x`'
    graph = trace(
        nn.Sequential(collections.OrderedDict({name: nn.ReLU(), "end": nn.Tanh()})), torch.ones(1)
    )
    import pydot  # here, so that `make test-gpu` can collect this file without it

    (parsed,) = pydot.graph_from_dot_data(graph.to_dot())
    assert [(e.get_source(), e.get_destination()) for e in parsed.get_edges()] == [
        ("input", "n0"),
        ("n0", "n1"),
    ]
    assert parsed.get_node("n0")[0].get_label().startswith('"a\\"];\\\\ <b>')
    line = graph.to_mermaid().splitlines()[2]
    assert line.startswith('  n0["a#34;#93;#59;#92; #60;b#62;#45;#45;#62;#96;x#96;<br>')


def test_real_models_and_folding():
    model, inputs = distilgpt2()
    graph = trace(model, **inputs)
    assert graph.sources("transformer.h.0.ln_2") == [
        "transformer.drop",
        "transformer.h.0.attn.resid_dropout",
    ]
    assert graph.fold(3).sources("transformer.h.4") == ["transformer.h.3"]
    assert [node.name for node in graph.fold(1).nodes] == ["transformer", "lm_head"]
    model, inputs = resnet50()
    block = "resnet.encoder.stages.0.layers.1"
    sources = trace(model, **inputs).sources(f"{block}.activation")
    assert sources == [f"{block}.layer.2.activation", f"{block}.shortcut"]
