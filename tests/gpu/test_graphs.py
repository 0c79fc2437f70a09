"""CUDA graphs: every replay records, and `every` still holds."""

import copy

import pytest
import torch
from torch import nn

import layerscope
from tests.gpu.test_streams import no_syncs
from tests.recording.plain_hooks import exact_inputs, make_exact
from tests.reference import assert_same_history

pytestmark = pytest.mark.gpu
STEPS = 9


def setting():
    model = make_exact(nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))).cuda()
    batches, plain = exact_inputs(STEPS, 256, 8).cuda(), copy.deepcopy(model)
    with layerscope.watch(plain, every=2, channels=True) as monitor:
        for x in batches:
            plain(x).square().sum().backward()
            monitor.step()
    return model, batches, monitor.history()


@pytest.mark.parametrize("warm_up", [2, 3], ids=["captured when on", "captured when off"])
def test_manual_capture(warm_up):
    model, batches, want = setting()
    monitor, x = layerscope.watch(model, every=2, channels=True), batches[0].clone()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for batch in batches[:warm_up]:
            model(batch).square().sum().backward()
            monitor.step()
    torch.cuda.current_stream().wait_stream(side)
    model.zero_grad()
    with torch.cuda.graph(graph):
        model(x).square().sum().backward()
    with no_syncs():
        for batch in batches[warm_up:]:
            x.copy_(batch)
            graph.replay()
            monitor.step()
    assert_same_history(monitor.history(), want)


def test_reduce_overhead():
    model, batches, want = setting()
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    monitor = layerscope.watch(model, every=2, channels=True)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for x in batches:
        compiled(x).square().sum().backward()
        model.zero_grad()
        monitor.step()
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert_same_history(monitor.history(), want)


def test_a_scaler_and_parameters_never_wait():
    model, batches, _ = setting()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
    kinds = ["gradient", "weight", "weight_gradient", "update"]
    with (
        layerscope.watch(model, kinds=kinds, optimizer=optimizer, scaler=scaler) as monitor,
        no_syncs(),
    ):
        for x in batches:
            scaler.scale(model(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            monitor.step()
    assert monitor.history()["2", "gradient"].mean.tolist() == [1] * STEPS


def test_a_scaler_with_reduce_overhead():
    model, batches, _ = setting()
    torch.compiler.reset()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    with layerscope.watch(model, scaler=scaler) as monitor:
        for x in batches:
            scaler.scale(compiled(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            monitor.step()
    assert monitor.history()["2", "gradient"].mean.tolist() == [1] * STEPS
