import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks import sass
from layerscope.bench import models, tensors, variants
from layerscope.bench.timing import Figure
from layerscope.kernels import _native, dispatch, streams
from layerscope.kernels.cuda import compiler
from tests.native import harness
from tests.native.emulated_gpu import CPU, emulated_gpu


@pytest.mark.parametrize(
    ("kernel", "what"),
    [("flat_bfloat16", "dense"), ("rows_bfloat16", "in padded rows")],
)
def test_the_inner_loop(benchmark, report, tmp_path, kernel, what):
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(benchmark.pedantic(compiler.compile_kernel, [kernel, "sm_90"]))
    loop = sass.inner_loop(cubin, atomics=32)
    what = f"sm_90, bfloat16, {what}"
    report(f"{what}: instructions for each element", len(loop) / 16, "{:.1f}")
    report(f"{what}: registers", sass.resources(cubin)["REG"], "{}")
    assert sass.resources(cubin)["STACK"] == 0


def test_host_time_with_a_launcher_that_does_nothing(race, report):
    """The emulator's driver returns at once, so this is all of our own time up to the launch."""
    workload = models.tiny_layers()
    jobs = {"bare": variants.bare(variants.Task(workload)).step}
    jobs["cpu"] = variants.watched(variants.Task(workload)).step
    jobs["cpu"]()  # a site keeps the kernel that it first met
    with emulated_gpu() as gpu:
        jobs["cuda"] = variants.watched(variants.Task(workload)).step
        jobs["cuda"]()
        gpu.controls.skips_launches = 1
        streams.KNOWN[CPU] = streams.Streams(CPU)
        del dispatch.DEVICE_KERNELS[CPU]
        result = race(jobs, 300, least_seconds=0.015)
    cpu, cuda = (result.seconds(name) - result.seconds("bare") for name in ("cpu", "cuda"))
    what = "host time for a CUDA tensor, with a launch that does nothing"
    report(what, Figure.of(cuda / 200 * 1e6), "{:.1f} µs")
    report("the same, against a tiny CPU tensor's", Figure.of(cuda / np.median(cpu)))


FIRST_STEP = """
import contextlib, json, sys, time, torch
from layerscope import watch
from tests.native.emulated_gpu import emulated_gpu, libcuda
device = "cuda" if sys.argv[1] == "cuda" else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Softmax(0)).to(device)
def step():
    with torch.autocast(device, torch.bfloat16):
        model(torch.ones(8, 64, device=device)).float().sum().backward()
    model[0].weight.grad.cpu()
step()
import torch._dynamo
device == "cuda" or libcuda(sys.argv[1])
began = time.perf_counter()
with contextlib.nullcontext() if device == "cuda" else emulated_gpu(sys.argv[1]):
    with watch(model, kinds=["input", "activation", "gradient"]):
        step()
        print(json.dumps(time.perf_counter() - began))
"""


@pytest.mark.parametrize("where", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_first_step(benchmark, report, tmp_path, where):
    """In a new process. It takes in the imports, and the kernels for float32 and bfloat16."""
    driver = "cuda" if where == "cuda" else harness.build_libcuda(tmp_path)
    environment = os.environ | {"LAYERSCOPE_CACHE": str(tmp_path / "cache")}

    def seconds():
        command = [sys.executable, "-Werror:layerscope", "-c", FIRST_STEP, driver]
        return json.loads(subprocess.check_output(command, env=environment))

    report(f"first step, {where}, cold", benchmark.pedantic(seconds), "{:.2f} s")
    cached = Figure.of([seconds() for _ in range(3)])
    report(f"first step, {where}, cached", cached, "{:.2f} s")
    assert 2 <= len(list((tmp_path / "cache").glob("*.code"))) < len(_native.CUDA_KERNELS)


@pytest.mark.gpu
@pytest.mark.parametrize("data", ["normal", "post-ReLU"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_share_of_a_plain_reads_bandwidth(race, report, dtype, data):
    size = 256 << 20
    inputs = tensors.inputs(size // dtype.itemsize, dtype, data, device="cuda")
    jobs = {
        "kernel": tensors.fused(inputs),
        "read": tensors.plain_read(inputs),
        "torch": tensors.over(inputs, tensors.three_calls),
    }
    result = race(jobs, 30, device="cuda")
    what = f"256 MB of {data} {dtype}"
    report(what, Figure.of(size / result.seconds("kernel") / 1e9), "{:,.0f} GB/s")
    report(f"{what}: share of a plain read", result.ratio("read", "kernel"), "{:.0%}")
    report(f"{what}: speed against mean + std + histc", result.ratio("torch", "kernel"))


@pytest.mark.gpu
def test_padded_logits(race, report):
    padded = [torch.randn(4096, 50_272, dtype=torch.bfloat16, device="cuda")]
    jobs = {"dense": tensors.fused(padded), "rows": tensors.fused([padded[0][:, :50_257]])}
    result = race(jobs, 30, device="cuda")
    report(
        "rows of 50,257 with a stride of 50,272: time against dense", result.ratio("rows", "dense")
    )


@pytest.mark.gpu
def test_a_small_tensor(race, report):
    """From a graph of 200 launches, so that the host's time is left out."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        launch = tensors.fused(tensors.inputs(1 << 16, torch.bfloat16, device="cuda"))
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(200):
            launch()
    seconds = race({"graph": graph.replay}, 30, device="cuda").seconds("graph")
    report("a tensor of 64K elements", Figure.of(seconds / 200 * 1e6), "{:.1f} µs")
