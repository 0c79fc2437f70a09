"""Patches stay for the rest of a process, so each case has a process of its own."""

import importlib
import inspect

import pytest
import wrapt

from layerscope.hooks.patches import PATCHES
from tests.gpu.scripts import run_script

CLIPS = """
import layerscope
model = torch.nn.Linear(1, 1, bias=False)
for _ in range(2):
    with layerscope.watch(model) as monitor:
        model.zero_grad()
        model(torch.full((1,), 3.0)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        monitor.step()
history = monitor.history()
norms = history.scalars.get("grad_norm_before_clipping")
print(len(history), norms, model.weight.grad.round().item())
"""
WRAPS = """
import functools, torch, warnings
warnings.simplefilter("always")
def wrap(owner, name, decorate):
    original = getattr(owner, name)
    setattr(owner, name, decorate(original)(lambda *a, **k: original(*a, **k)))
"""


@pytest.mark.parametrize(
    ("change", "norm", "warned"),
    [
        ("wrap(torch.nn.utils, 'clip_grads_with_norm_', lambda f: lambda g: g)", "[3.]", []),
        ("wrap(torch.nn.utils.clip_grad, '_clip_grads_with_norm_', functools.wraps)", "[3.]", []),
        (
            "wrap(torch.nn.utils.clip_grad, '_clip_grads_with_norm_', lambda f: lambda g: g)",
            "None",
            ["the gradient norm before clipping is not recorded"],
        ),
        ("del torch.cuda.make_graphed_callables", "[3.]", ["cannot be used on a watched module"]),
    ],
    ids=["public name", "with wraps", "opaque wrapper", "missing target"],
)
@pytest.mark.slow
def test_a_patch_that_fails_costs_one_warning_and_its_own_feature(tmp_path, change, norm, warned):
    done = run_script(tmp_path, WRAPS + change + CLIPS)
    assert done.stdout == f"2 {norm} 1.0\n"
    lines = [line for line in done.stderr.splitlines() if "layerscope: " in line]
    assert len(lines) == len(warned) and all(map(str.endswith, lines, warned))


@pytest.mark.parametrize("name", [name for name in PATCHES if PATCHES[name].module[:5] == "torch"])
def test_each_target_exists_in_this_torch(name):
    patch = PATCHES[name]
    for path in patch.targets.split():
        target = wrapt.resolve_path(importlib.import_module(patch.module), path)[2]
        assert not (patch.in_place and inspect.unwrap(target).__closure__)
