"""With a mask, a padded batch gives the numbers of its sentences one by one."""

import contextlib

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerscope
from tests.recording.plain_hooks import our_calls_in
from tests.reference import assert_same_history

KINDS = ("input", "activation", "gradient")
LENGTHS = 7, 3, 5, 2


def llama():
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=2,
        num_attention_heads=2, use_cache=False,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def padded(sentences, left):
    length = max(map(len, sentences))
    ids, mask = torch.zeros(2, len(sentences), length, dtype=torch.long)
    for row, one in enumerate(sentences):
        at = slice(length - len(one), None) if left else slice(len(one))
        ids[row, at], mask[row, at] = one, 1
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}


def loss_of(call, batch):
    return (call(**batch).logits.square().mean(-1) * batch["attention_mask"]).sum()


SLOW_WAYS = [pytest.param(way, marks=pytest.mark.slow) for way in ("compiled", "compiled step")]


@pytest.mark.parametrize("way", ["right", "left", "checkpoint", "reentrant", "blocks", *SLOW_WAYS])
def test_padding_changes_no_number(way):
    model, sentences = llama(), [torch.randint(1, 50, (length,)) for length in LENGTHS]
    chosen = {"modules": (nn.Linear, nn.Embedding, type(model.model.norm)), "kinds": KINDS}
    with layerscope.watch(model, **chosen, channels=True) as alone:
        for one in sentences:
            loss_of(model, padded([one], False)).backward()
    call, step = model, loss_of
    if way in ("checkpoint", "reentrant", "blocks"):
        model.gradient_checkpointing_enable({"use_reentrant": way != "checkpoint"})
    for block in model.model.layers if way == "blocks" else ():
        block.compile(backend="aot_eager")
    if way == "compiled":
        call = torch.compile(model, backend="aot_eager", fullgraph=True)
    if way == "compiled step":
        step = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    with layerscope.watch(model, **chosen, channels=True, mask="auto") as monitor:
        batches = [padded(part, way != "right") for part in (sentences[:2], sentences[2:])]
        loss = sum(step(call, batch) for batch in batches)  # each has its own mask
        loss.backward()
    assert_same_history(monitor.history(), alone.history(), ["count"])  # some gradients are noise
    assert monitor.history().about["padding"] == {
        "sources": ["attention_mask"],
        "counted_whole": [],
    }


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("as_float", [False, True])
@pytest.mark.parametrize("length", [4, 6])
def test_torchs_masks_mark_the_padding(device, batch_first, as_float, length):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(device)
    x, lengths = torch.randn(4, length, 16, device=device), torch.tensor([length, 1, 3, 2])
    is_padding = (torch.arange(length) >= lengths[:, None]).to(device)
    turned = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    chosen = ["*.linear?", "*.norm?"]
    with layerscope.watch(model, chosen) as alone:
        for row, n in enumerate(lengths):
            model(turned(x[row : row + 1, :n])).pow(3).sum().backward()
    with layerscope.watch(model, chosen, mask="auto") as monitor:
        mask = (
            is_padding.float().masked_fill(is_padding, -torch.inf)
            if as_float
            else is_padding.clone()
        )
        output = turned(model(turned(x), src_key_padding_mask=mask))
        mask.zero_()  # a loader may reuse it
        (output.pow(3) * ~is_padding[..., None]).sum().backward()
    for site, want in alone.history().items():
        got = monitor.history()[site]
        assert got.count == want.count
        np.testing.assert_allclose(got.rms, want.rms, rtol=1e-4)


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.pooled = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x, valid=None):
        flat = checkpoint(self.tokens, x.flatten(0, 1), use_reentrant=False)
        return self.pooled(flat.view(*x.shape[:2], -1).mean(1))


@pytest.mark.parametrize("by_name", [True, False])
def test_a_flattened_batch_and_a_mask_of_the_users_own(device, by_name):
    model, valid = Flattening().to(device), torch.tensor([[1, 1, 0], [1, 0, 0]], device=device)
    x = torch.randn(2, 3, 4, device=device).masked_fill(valid[..., None] == 0, torch.nan)
    with layerscope.watch(model, mask="valid" if by_name else None) as monitor:
        for step in range(3):
            given = valid if step < 2 else None
            if not by_name:
                monitor.mask(given)
            model(x, given).sum().backward()
            monitor.step()
    history = monitor.history()
    assert history["tokens", "activation"].nans.tolist() == [0, 0, 24]
    assert history["tokens", "gradient"].count.tolist() == [24, 24, 48]
    assert history.about["padding"]["counted_whole"] == ["pooled"]
    assert "padding left out, except in pooled" in history.heading()


@pytest.mark.parametrize("length", [3, 5])
def test_an_encoders_mask_is_not_used_for_the_decoder(length):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=20, decoder_start_token_id=0, **sizes)
    model, mask = transformers.T5ForConditionalGeneration(config), torch.ones(2, 5).tril(2)
    with layerscope.watch(model, "*.wo", mask="auto") as monitor:
        ids, labels = torch.ones(2, 5).long(), torch.ones(2, length).long()
        model(input_ids=ids, attention_mask=mask, labels=labels).loss.backward()
    history = monitor.history()
    counts = {name.split(".")[0]: int(one.count[0]) for (name, _), one in history.items()}
    assert counts == {"encoder": 7 * 8, "decoder": 2 * length * 8}
    assert [name[:7] for name in history.about["padding"]["counted_whole"]] == ["decoder"]


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["by hand", "reduce-overhead"])
def test_each_replay_of_a_graph_has_its_own_mask(how):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).cuda()
    x, graph = torch.randn(2, 8, 16, device="cuda"), torch.cuda.CUDAGraph()
    call = torch.compile(model, mode="reduce-overhead") if how != "by hand" else model
    with layerscope.watch(model, "1") as monitor:
        for kept in range(1, 7):
            monitor.mask((torch.arange(8, device="cuda") < kept).expand(2, 8))
            if how == "by hand" and kept > 1:
                with torch.cuda.graph(graph) if kept == 2 else contextlib.nullcontext():
                    _ = kept == 2 and model(x).sum().backward()
                graph.replay()
            else:
                call(x).sum().backward()
            model.zero_grad()
            monitor.step()
    for summary in monitor.history().values():
        assert summary.count.tolist() == [64 * kept for kept in range(1, 7)]


def test_bad_masks_are_refused_and_compare_tells_of_another_choice():
    model, x = Flattening(), torch.randn(2, 3, 4)
    with pytest.raises(ValueError, match=r"no module takes an argument 'vaild'.*valid"):
        layerscope.watch(model, mask="vaild")
    with pytest.raises(TypeError, match=r"monitor\.mask"):
        layerscope.watch(model, mask=x)
    histories = []
    for mask in (None, "valid"):
        with layerscope.watch(model, mask=mask) as monitor:
            with pytest.raises(ValueError, match="examples, tokens"):
                monitor.mask(x)
            model(x, torch.ones(2, 3).tril())
        histories.append(monitor.history())
    assert "only the second run leaves padding out" in layerscope.compare(*histories)[0].message


def test_no_python_runs_for_each_block_under_a_mask_and_only_with_grad():
    def calls_with(depth):
        blocks = (nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh()) for _ in range(depth))
        model = nn.Sequential(*blocks)
        with layerscope.watch(model, only_with_grad=True) as monitor:

            def step():
                monitor.mask(torch.tensor([[1, 1, 0], [1, 0, 0]]))
                model(torch.ones(2, 3, 4)).sum().backward()

            for _ in range(3):
                step()
                monitor.step()
            calls = our_calls_in(step)
        assert {tuple(one.count) for one in monitor.history().values()} == {(12,) * 4}
        return calls

    assert calls_with(2) == calls_with(9)


@pytest.mark.parametrize("changes", [False, True])
def test_a_mask_that_is_passed_on_is_read_again_if_it_was_changed_in_place(changes):
    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.Tanh()

        def forward(self, input_ids, attention_mask):
            return self.act(input_ids)

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def forward(self, input_ids, attention_mask):
            if changes:
                attention_mask[:, 0] = 0
            return self.inner(input_ids, attention_mask)

    model, lengths = Outer(), [5, 3, 4, 2]
    with layerscope.watch(model, mask="auto") as monitor:
        for length in lengths:
            model(torch.ones(1, 5, 7), (torch.arange(5) < length)[None].long())
            monitor.step()
    counts = monitor.history()["inner.act", "activation"].count
    assert counts.tolist() == [7 * (length - changes) for length in lengths]
