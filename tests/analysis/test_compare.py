import copy

import pytest
import torch

import layerscope
from benchmarks.bugs import cases, healthy, recipes
from layerscope import compare
from layerscope.cli import main

GPT = recipes.GPT.but(steps=40)


def in_halves(run, loss):
    """The same step as two micro-batches, which rounds otherwise."""
    run.optimizer.step()
    run.optimizer.zero_grad()


def halves(model, batch):
    total = 0
    for part in zip(batch[0].chunk(2), batch[1].chunk(2), strict=True):
        (loss := recipes.classify(model, part) / 2).backward()
        total += loss.detach()
    return total


@pytest.mark.parametrize("recipe", [GPT, recipes.MLP, recipes.LLAMA], ids=["gpt", "mlp", "llama"])
@pytest.mark.slow
def test_rounding_schedules_and_seeds_are_no_difference(recipe):
    first = recipe.train()
    assert compare(first, recipe.but(loss=halves, update=in_halves).train()) == []
    assert compare(first, recipe.train(every="auto", bins=7)) == []
    assert compare(first, recipe.train(seed=1)) == []


def test_bfloat16_is_no_difference():
    assert compare(GPT.train(), GPT.but(loss=healthy.autocast).train()) == []


@pytest.mark.parametrize("kinds", [("activation", "gradient"), ("activation",)])
def test_a_small_change_is_placed(kinds):
    change = recipes.at(20, lambda run: setattr(run.model[1][1].norm, "eps", 1e-3))
    (finding,) = compare(GPT.train(kinds=kinds), GPT.but(each_step=change).train(kinds=kinds))
    assert (finding.code, finding.name, finding.step) == ("diverged", "1.1.norm", 20)


def test_a_real_difference_shows_through_another_seed():
    larger = recipes.changed(recipes.mlp, lambda model: model[3].weight.mul_(5))
    (finding,) = compare(recipes.MLP.train(), recipes.MLP.but(build=larger).train(seed=1))
    assert (finding.name, finding.kind, finding.step) == ("3", "activation", 0)


def test_lacking_sites_and_the_command(tmp_path, capsys):
    longer = recipes.MLP.but(build=cases.inserted(6, torch.nn.Softmax(-1)))
    for name, recipe in (("a", recipes.MLP), ("b", recipes.MLP), ("c", longer)):
        recipe.but(steps=5).train(path=tmp_path / name)
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "c")]) == 1
    assert "[silent] Only the second run" in capsys.readouterr().out


def test_captures_give_each_layers_error(tmp_path, capsys):
    model, tokens = recipes.llama(), recipes.text()[0]
    swapped = copy.deepcopy(model)
    cases.swap_projections(swapped)
    for name, one in (("a", model), ("b", swapped), ("c", copy.deepcopy(model).bfloat16())):
        with layerscope.capture(one, "*_proj", tmp_path / name):
            one(tokens)
    a, b, c = (layerscope.load_capture(tmp_path / name) for name in "abc")
    assert 1e-3 < max(row.relative for row in a.errors(c)) < 2e-2
    first = next(row for row in a.errors(b) if row.relative)
    assert (first.name, round(first.relative, 1)) == ("model.layers.1.mlp.gate_proj", 1.4)
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    assert "relative error" in capsys.readouterr().out


def test_steps_that_were_not_recorded_are_owned_up_to():
    def run(factor):
        with layerscope.watch(model := torch.nn.Identity(), every=4) as monitor:
            for step in range(9):
                model(torch.arange(8.0) * (factor if step >= 6 else 1))
                monitor.step()
        return monitor.history()

    (finding,) = layerscope.compare(run(1), run(2))
    assert (finding.step, finding.steps) == (8, (5, 8))
    assert finding.evidence["second_rms"] == pytest.approx(2 * finding.evidence["first_rms"])


def test_a_slow_creep_is_told_where_the_optimizers_differ():
    def train(beta):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
        optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, beta))
        with layerscope.watch(model, optimizer=optimizer) as monitor:
            for _ in range(100):
                (model(torch.randn(64, 8)) - 1).square().mean().backward()
                optimizer.step(), optimizer.zero_grad(), monitor.step()
        return monitor.history()

    for beta, verb in ((0.99, "first differ"), (0.998, "slowly drift")):
        (finding,) = layerscope.compare(train(0.999), train(beta))
        assert finding.message.startswith(f"The runs {verb}")
        assert finding.details[-1].endswith(f"betas: [0.9, 0.999] against [0.9, {beta}]")
