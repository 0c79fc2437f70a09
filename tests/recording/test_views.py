"""Random views and in-place operations, against `retain_grad` on a twin that works on copies."""

import functools
import os
import random

import pytest
import torch
from torch import nn

import layerscope
from tests.recording.plain_hooks import Wired, exact_inputs
from tests.reference import assert_summarizes

VIEWS = [
    lambda x: x,
    lambda x: x[1:],
    lambda x: x[::2],
    lambda x: x[..., :2],
    lambda x: x.transpose(0, -1),
    lambda x: x.reshape(-1, x.shape[0]),
    lambda x: x[None].squeeze(0),
    lambda x: x.chunk(2, -1)[0][:],
    lambda x: x[:1].expand(x.shape),
    lambda x: x[None].expand(2, *x.shape),
    lambda x: x.diagonal()[:, None],
    lambda x: x.unfold(0, min(2, len(x)), 1),
]
CHANGES = [
    (lambda x: x, lambda x: x),
    (torch.relu_, torch.relu),
    (lambda x: x.mul_(3), lambda x: x * 3),
    (lambda x: x.clamp_(-2, 2), lambda x: x.clamp(-2, 2)),
]


def through(views, x):
    return functools.reduce(lambda y, view: view(y), views, x * 2)


def can_change(make):
    try:
        make().add_(0)
    except RuntimeError:
        return False
    return not any(n > 1 and s == 0 for n, s in zip(make().shape, make().stride(), strict=True))


def check(views, change, copying_change, compile=lambda model: model):
    x = exact_inputs(4, 6).requires_grad_()
    output = through(views, x).clone()
    output.retain_grad()
    weights = exact_inputs(*output.shape)
    (copying_change(output) * weights).sum().backward()

    model = Wired(
        lambda m, x: (change(m.layer(x)) * weights).sum(),
        layer=Wired(lambda m, x: through(views, x)),
    )
    with layerscope.watch(model) as monitor:
        compile(model)(x).backward()
    assert_summarizes(monitor.history()["layer", "activation"][0], output.detach())
    assert_summarizes(monitor.history()["layer", "gradient"][0], output.grad)


def test_random_views_and_changes():
    changed = 0
    for seed in range(30 * int(os.environ.get("LAYERSCOPE_TEST_SEEDS", 12))):
        rng = random.Random(seed)
        views, change = rng.choices(VIEWS, k=rng.randint(1, 3)), rng.choice(CHANGES)
        make = functools.partial(through, views, torch.ones(4, 6, requires_grad=True))
        try:
            if not make().numel():
                continue
        except (RuntimeError, IndexError):  # these views do not fit together
            continue
        if VIEWS[-1] in views or not can_change(make):
            change = CHANGES[0]
        changed += change is not CHANGES[0]
        check(views, *change)
    assert changed > 80


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_an_expanded_part_is_not_its_whole_base(backend):
    torch.compiler.reset()
    compile = functools.partial(torch.compile, backend=backend, fullgraph=True)
    check([VIEWS[8]], *CHANGES[0], compile if backend else nn.Module.train)
