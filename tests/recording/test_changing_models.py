"""Models that change, are exported or are very large, after `watch`."""

import copy
import cProfile
import io
import pstats

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from transformers import GPT2Config, GPT2LMHeadModel

import layerscope
from tests.reference import assert_summarizes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def test_a_replaced_layer_is_followed():
    model = mlp()
    with layerscope.watch(model, kinds=["activation", "weight"]) as monitor:
        model(torch.ones(4))
        monitor.step()
        removed, model[2] = model[2], nn.Linear(8, 5)
        output = model(torch.ones(4))
        removed(torch.ones(8))
        monitor.step()
    history = monitor.history()
    assert_summarizes(history["2", "activation"][1], output)
    assert history["2.weight", "weight"].count.tolist() == [16, 40]
    assert not removed._forward_hooks


def test_resized_embeddings_are_followed():
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=10))
    with layerscope.watch(model, kinds="weight") as monitor:
        monitor.step()
        model.resize_token_embeddings(13, mean_resizing=False)
        monitor.step()
    assert monitor.history()["transformer.wte.weight", "weight"].count.tolist() == [80, 104]


def test_a_new_parametrization_is_never_run_by_us():
    def train(watched):
        torch.manual_seed(0)
        model = mlp()
        monitor = layerscope.watch(model, kinds="weight") if watched else None
        parametrizations.spectral_norm(model[0])  # each read of the weight changes its state
        for _ in range(3):
            model(torch.ones(4))
            if monitor:
                monitor.step()
        return model.state_dict(), monitor

    (bare, _), (state, monitor) = train(False), train(True)
    torch.testing.assert_close(state, bare, rtol=0, atol=0)
    assert ("0.parametrizations.weight.original", "weight") in monitor.history()


def test_a_watched_model_can_be_traced():
    model, x = mlp(), torch.ones(3, 4)
    with layerscope.watch(model, kinds=["input", "activation", "gradient"]) as monitor:
        model(x).sum().backward()
        monitor.step()
        traced = torch.jit.trace(model.eval(), x)
        assert torch.equal(traced(x), model(x))
    assert "layerscope" not in traced.code


@pytest.mark.parametrize("how", ["saved", "copied"])
def test_a_copy_is_as_if_it_had_never_been_watched(how):
    model, x = mlp(), torch.ones(3, 4)
    model[0].register_forward_hook(doubled)
    with layerscope.watch(model, kinds=["input", "activation", "gradient"]):
        torch.save(model, saved := io.BytesIO())
        saved.seek(0)
        twin = copy.deepcopy(model) if how == "copied" else torch.load(saved, weights_only=False)
    assert [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in twin.modules()] == [
        0,
        1,
        0,
        0,
    ]
    for ready in (
        torch.jit.script(twin),
        torch.export.export(twin, (x,)).module(),
        torch.compile(twin, backend="eager", fullgraph=True),
    ):
        assert torch.equal(ready(x), model(x))


def doubled(module, inputs: tuple[torch.Tensor], output: torch.Tensor):
    return output * 2


def test_a_scripted_child_is_skipped_with_a_warning():
    model = nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Linear(4, 4)))
    with pytest.warns(RuntimeWarning, match="skipping '1': a TorchScript module"):
        monitor = layerscope.watch(model, kinds="activation")
    model(torch.ones(4))
    assert list(monitor.history()) == [("0", "activation")]


def count_calls(work):
    """Python calls stand in for time, which a test must not measure."""
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def test_the_work_grows_no_faster_than_the_model():
    def calls(size):
        model = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(size))
        optimizers = [torch.optim.SGD([p], 0.1) for p in model.parameters()]
        monitors = []

        def work():
            names = [str(index) for index in range(size)]
            monitors.append(layerscope.watch(model, names, kinds=["activation", "update"]))
            for optimizer in optimizers:
                optimizer.step()
            monitors[0].step()

        count = count_calls(work)
        assert len(monitors[0].history()) == size
        return count

    calls(1)
    assert calls(400) < 4.4 * calls(100)
