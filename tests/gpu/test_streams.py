"""What only a GPU can show. The reference tests run on it too, through the `backend` fixture."""

import contextlib

import pytest
import torch
from torch import nn

import layerscope
from layerscope.kernels import dispatch
from tests.reference import assert_summarizes

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_native_kernel_is_in_use():
    assert dispatch.has_device_kernel(torch.device("cuda", 0))
    assert layerscope.info()["fallbacks"] == {}


@pytest.mark.parametrize("native", [True, False])
def test_a_watched_loop_never_waits(monkeypatch, native):
    monkeypatch.setattr(dispatch, "has_device_kernel", lambda device: native)
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(True), nn.Linear(512, 1)).cuda()
    optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(256, 64, device="cuda")
    with no_syncs():
        monitor = layerscope.watch(model, every=2, channels=True, buffer_bytes=60_000)
        for _ in range(60):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()
    assert monitor.history()["1", "gradient"].count.tolist() == [256 * 512] * 30


def test_one_launch_and_no_allocation_after_warm_up():
    model, x = nn.Identity(), torch.randn(1 << 22, device="cuda")
    with layerscope.watch(model):
        model(x)
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            model(x)
            torch.cuda.synchronize()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    on_device = [
        e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA
    ]
    assert len(on_device) == 1, on_device


def test_side_streams_that_run_at_once():
    model, streams = nn.Identity(), [torch.cuda.Stream() for _ in range(10)]
    data = torch.randn(5, len(streams), 300_000, device="cuda")
    torch.cuda.synchronize()
    with layerscope.watch(model) as monitor:
        for step in data:
            for stream, x in zip(streams, step, strict=True):
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(5_000_000)  # so that step() comes before the kernels run
                    model(x + 0)
            monitor.step()
    for index, step in enumerate(data):
        assert_summarizes(monitor.history()["", "activation"][index], step)


def test_results_repeat_to_the_bit():
    x = torch.randn(30_000_001, device="cuda").bfloat16()
    first = layerscope.summarize(x)
    assert_summarizes(first, x)
    assert all(layerscope.summarize(x) == first for _ in range(20))


def test_each_device_whichever_is_current():
    x = torch.randn(100_000)
    for index in range(torch.cuda.device_count()):
        assert_summarizes(layerscope.summarize(x.to(f"cuda:{index}")), x)
        assert torch.cuda.current_device() == 0
