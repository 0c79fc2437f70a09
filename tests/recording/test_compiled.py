"""Compiled and checkpointed runs record what the plain eager run does."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import layerscope
from tests.gpu.scripts import run_script
from tests.recording.plain_hooks import (
    Wired,
    assert_matches,
    exact_inputs,
    make_exact,
    record_plainly,
)
from tests.reference import assert_same_history

non_reentrant = functools.partial(checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoint, use_reentrant=True)
selective = functools.partial(
    non_reentrant,
    context_fn=functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.clamp.default]
    ),
)
CHECKPOINTS = {
    "non-reentrant": non_reentrant,
    "reentrant": reentrant,
    "selective": selective,
    "nested": lambda block, x: non_reentrant(lambda y: reentrant(block, y), x),
}
KINDS = ("input", "activation", "gradient")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.relu, self.b, self.drop = (
            nn.Linear(4, 8),
            nn.ReLU(True),
            nn.Linear(8, 4),
            nn.Dropout(0.0),
        )

    def forward(self, x):
        y = self.drop(self.b(self.relu(self.a(x))))
        y += x
        return y.clamp(-3, 3)


class Net(nn.Module):
    def __init__(self, depth=2, around=None):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.around = make_exact(nn.ModuleList(Block() for _ in range(depth))), around

    def forward(self, x):
        for block in self.blocks:
            x = self.around(block, x) if self.around else block(x)
        return x


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch._dynamo.config.skip_nnmodule_hook_guards = True


def train(model, monitor, steps=4):
    torch.manual_seed(1)
    for step in range(steps):
        for loss in [
            model(exact_inputs(3, 5 + step, 4).requires_grad_()).square().sum() for _ in range(2)
        ]:
            loss.backward()
        monitor.step()
    return monitor.history()


def eager(depth=2, modules=None, **options):
    model = Net(depth)
    return train(model, layerscope.watch(model, modules, kinds=KINDS, **options))


@pytest.mark.parametrize("around", CHECKPOINTS)
def test_checkpointing_counts_each_value_once(around):
    model = Net(around=CHECKPOINTS[around])
    assert_same_history(train(model, layerscope.watch(model, kinds=KINDS)), eager())


@pytest.mark.parametrize("around", [None, "non-reentrant", "reentrant", "selective"])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_whole_model_with_inductor(around):
    model = Net(around=CHECKPOINTS.get(around))
    model = torch.compile(model, fullgraph=True, dynamic=True)
    monitor = layerscope.watch(model, kinds=KINDS, every=2, channels=True)
    history = train(model, monitor)
    assert_same_history(history, eager(every=2, channels=True))
    assert list(history) == list(eager())


@pytest.mark.parametrize("around", [None, "non-reentrant"])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_24_identical_blocks_compile_once(around):
    model = Net(24, CHECKPOINTS.get(around))
    for block in model.blocks:
        block.compile(fullgraph=True, dynamic=True)
    history = train(model, layerscope.watch(model, "blocks.*", kinds=KINDS, every=3))
    assert_same_history(history, eager(24, "blocks.*", every=3))


def test_wrappers_leave_names_alone():
    model = Net()
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(
            checkpoint_wrapper(block), backend="aot_eager", fullgraph=True
        )
    assert_same_history(train(model, layerscope.watch(model, kinds=KINDS)), eager())


@pytest.mark.parametrize("modules", [None, "blocks.1.a"])
def test_watching_and_closing_after_compiled_runs(modules):
    model = Net()
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    for _ in range(2):
        model(exact_inputs(3, 9, 4).requires_grad_()).sum().backward()
        with layerscope.watch(model, modules, kinds=KINDS) as monitor:
            train(model, monitor)
        assert_same_history(train(model, monitor), eager(modules=modules))


def test_eval_mode_and_an_unused_output():
    def run(compile):
        torch.manual_seed(0)
        model = make_exact(
            Wired(
                lambda m, x: (m.a(x), m.c(m.b(x))),
                a=nn.Linear(4, 4),
                b=nn.Linear(4, 4),
                c=nn.Linear(4, 4),
            )
        )
        monitor, call = layerscope.watch(model), compile(model)
        call(exact_inputs(9, 4))[0].square().sum().backward()
        with torch.no_grad():
            call.eval()(exact_inputs(2, 4))
        return monitor

    plain, compiled = (
        run(lambda m: m),
        run(functools.partial(torch.compile, backend="aot_eager", fullgraph=True)),
    )
    for mode in ("train", "eval"):
        assert_same_history(compiled.history(mode), plain.history(mode))
    assert compiled.history().silent == [("b", "gradient"), ("c", "gradient")]


def test_tuple_outputs_pass_through_and_recorded_tensors():
    def wiring(m, x):
        y, weights = m.attend(m.same(x))
        m.monitor.record("logits", y @ y.T)
        return y.sum() + weights["w"].square().sum()

    def run(compile):
        torch.manual_seed(0)
        attend = Wired(lambda m, x: (x * 2, {"w": x.abs()}))
        model = Wired(wiring, same=nn.Identity(), attend=attend)
        model.monitor = layerscope.watch(model)
        x = exact_inputs(6, 4).requires_grad_()
        compile(model)(x * 1).backward()
        copy.deepcopy(model)(x)
        return model.monitor.history()

    want = run(lambda m: m)
    assert want["logits", "activation"].count.tolist() == [36]
    assert ("attend[1]['w']", "gradient") in want
    assert_same_history(run(functools.partial(torch.compile, fullgraph=True)), want)


def test_a_compiled_training_step_with_graph_breaks():
    def run(compile):
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        monitor = layerscope.watch(
            model, kinds=["activation", "gradient", "weight_gradient"], optimizer=optimizer
        )

        @compile
        def step(x):
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()

        for _ in range(3):
            step(exact_inputs(3, 4))
        return monitor.history()

    assert_same_history(run(torch.compile(backend="aot_eager")), run(lambda f: f))


def test_an_exported_program_holds_nothing_of_layerscope():
    model = Net()
    with layerscope.watch(model):
        assert "layerscope" not in torch.export.export(model, (torch.ones(2, 4),)).graph_module.code


def test_handles_are_static_inputs_as_cuda_graphs_need():
    from torch._dynamo.backends.common import aot_autograd

    static = []

    def compiler(graph, inputs):
        indices = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        static.extend(i in indices for i, x in enumerate(inputs) if x.dtype == torch.uint8)
        return graph

    model = Net(1)
    with layerscope.watch(model), torch.no_grad():
        torch.compile(model, backend=aot_autograd(fw_compiler=compiler))(torch.ones(2, 4))
    assert static == [True] * 4


@pytest.mark.parametrize("in_place", [False, True])
def test_a_view_of_a_modules_input(in_place):
    def wiring(m, x):
        base = x * 2
        aside = base.sum() * 3
        first, second = m.flat(base), m.flat(x * 5)
        if in_place:
            second += 1
        return first.square().sum() + second.square().sum() + aside

    def run(compile):
        model = Wired(wiring, flat=nn.Flatten())
        return train(compile(model), layerscope.watch(model), steps=1)

    assert_same_history(run(functools.partial(torch.compile, fullgraph=True)), run(lambda m: m))


def test_handles_follow_a_model_that_moves_after_watch():
    """One input on another device would keep a graph from being a CUDA graph."""
    devices = []

    def backend(graph, inputs):
        devices.append({x.device.type for x in inputs})
        return graph

    with layerscope.watch(model := nn.Linear(4, 4)):
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        for device in ("cpu", "meta"):
            model.to(device)
            compiled(torch.ones(4, device=device))
    assert devices == [{"cpu"}, {"meta"}]


def test_pending_changes_to_python_objects_survive():
    class Box:
        pass

    def wiring(m, x):
        box, item = Box(), Box()
        box.items = [item]
        item.scale = 3
        x = m.first(x, box)
        item.scale = 5
        return m.second(x, box).sum()

    def scaled():
        return Wired(lambda m, x, box: m.linear(x) * box.items[0].scale, linear=nn.Linear(4, 4))

    model, x = make_exact(Wired(wiring, first=scaled(), second=scaled())), exact_inputs(3, 4)
    bare = model(x)
    with layerscope.watch(model) as monitor:
        watched = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
        watched.backward()
    assert watched == bare != 0
    assert monitor.history()["second.linear", "gradient"].mean.tolist() == [5]


@pytest.mark.parametrize("compiles_forward", [False, True])
def test_compiled_autograd(compiles_forward):
    model = make_exact(nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2)))
    x, compiler = exact_inputs(3, 4), torch.compile(backend="aot_eager")
    seen = record_plainly(model, lambda model: model(x).square().sum().backward())
    with layerscope.watch(model) as monitor, torch._dynamo.compiled_autograd._enable(compiler):
        (compiler(model) if compiles_forward else model)(x).square().sum().backward()
    assert_matches(monitor.history(), seen)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_true_zero_gradients_stay_and_made_up_ones_go(backend):
    """The head's zero weights give the trunk true zeros. Each step uses other outputs."""

    def wiring(m, x):
        hidden = m.trunk(x)
        logits = m.head(hidden)
        return logits.sum(), logits.detach(), m.side(hidden), m.other(x)

    def run(compile):
        torch.manual_seed(0)
        names = "trunk", "head", "side", "other"
        model = make_exact(Wired(wiring, **{name: nn.Linear(4, 4) for name in names}))
        nn.init.zeros_(model.head.weight)
        with layerscope.watch(model) as monitor:
            call = compile(model)
            for used in ([0], [0], [2], [3], [0, 2, 3], [0]):
                outputs = call(exact_inputs(9, 4))
                sum(outputs[index].sum() for index in used).backward()
                monitor.step()
        return monitor.history()

    plain = run(lambda m: m)
    assert plain["trunk", "gradient"].count.tolist() == [36, 36, 36, 0, 36, 36]
    assert plain["trunk", "gradient"].zeros[0] == 36
    assert_same_history(
        run(functools.partial(torch.compile, backend=backend, fullgraph=True)), plain
    )


CACHED = """
import torch, layerscope
from torch._dynamo.utils import counters
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Identity())
with layerscope.watch(model) as monitor:
    torch.compile(model)(torch.ones(2, 4)).square().sum().backward()
print(counters["aot_autograd"]["autograd_cache_hit"], monitor.history()["0", "gradient"].std)
"""


@pytest.mark.slow
def test_a_second_process_finds_the_compiled_graph_in_the_cache(tmp_path):
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (run_script(tmp_path, CACHED, **environment).stdout.split() for _ in range(2))
    assert (first[0], second[0]) == ("0", "1")
    assert first[1] == second[1] != "[nan]"
