"""Real models, against plain hooks that clone."""

import pydoc_data.topics

import pytest
import torch
import transformers
from sklearn.datasets import load_sample_images

import layerscope
from tests.recording.plain_hooks import assert_matches, record_plainly


def distilgpt2():
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(pydoc_data.topics.topics["assert"], return_tensors="pt").input_ids[:, :24]
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, {"input_ids": ids, "labels": ids, "use_cache": False}


def resnet50():
    photos = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    pixels = photos.permute(0, 3, 1, 2)[..., ::6, ::8].contiguous() / 127.5 - 1
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, {"pixel_values": pixels, "labels": torch.tensor([698, 985])}


@pytest.mark.parametrize(
    ("load", "names"),
    [
        (distilgpt2, None),
        (distilgpt2, ["", "transformer", "transformer.h.2", "transformer.h.3.attn"]),
        (resnet50, None),
        (resnet50, ["", "resnet", "resnet.encoder.stages.1"]),
    ],
)
def test_values_are_right_and_training_is_undisturbed(load, names):
    model, inputs = load()
    model.train()

    def run(model):
        torch.manual_seed(0)
        model.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        return [loss, *(p.grad for p in model.parameters()), torch.rand(3)]

    bare, seen = run(model), record_plainly(model, run, names)
    with layerscope.watch(model, names) as monitor:
        watched = run(model)
    assert all(torch.equal(a, b) for a, b in zip(bare, watched, strict=True))
    history = monitor.history()
    # The loss is made from the logits inside the model, so where they are a view they have a
    # gradient that a clone outside it does not get.
    inner = set(history) - set(seen)
    assert inner <= {("['logits']", "gradient")}
    seen |= dict.fromkeys(inner)
    assert len(seen) > (5 if names else 100)
    assert_matches(history, seen)
