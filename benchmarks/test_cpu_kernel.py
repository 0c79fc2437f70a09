import itertools

import numpy as np
import pytest
import torch

from layerscope.bench import tensors
from layerscope.bench.timing import Figure
from layerscope.kernels import dispatch

SIZES = [1 << 16, 1 << 20, 1 << 25]
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
TARGETS = {"avx512": {"float32": 25, "bfloat16": 60}, "avx2": {"float32": 10, "bfloat16": 25}}


def on_kernel(name, job):
    def forced():
        dispatch.use_cpu_kernel(name)
        job()

    return forced


@pytest.fixture(autouse=True)
def _restore_kernel():
    before = dispatch.cpu_kernel()
    yield
    dispatch.use_cpu_kernel(before)


@pytest.mark.parametrize("dtype", DTYPES)
def test_against_mean_std_histc(race, report, dtype):
    kernels, variants = dispatch.cpu_kernels()[:-1], {}
    cases = list(itertools.product(SIZES, ["normal", "post-ReLU"]))
    for case in cases:
        inputs = tensors.inputs(case[0], DTYPES[dtype], case[1])
        variants[f"torch {case}"] = tensors.over(inputs, tensors.three_calls)
        for kernel in kernels:
            dispatch.use_cpu_kernel(kernel)
            variants[f"{kernel} {case}"] = on_kernel(kernel, tensors.fused(inputs))
    result = race(variants, rounds=9, least_seconds=0.01)
    for kernel in kernels:
        ratios = [
            result.seconds(f"torch {case}") / result.seconds(f"{kernel} {case}") for case in cases
        ]
        mean = Figure.of(np.exp(np.log(ratios).mean(axis=0)))
        what = f"{kernel} kernel, {dtype}: speed against mean + std + histc"
        report(what, mean, "{:.1f}x", at_least=TARGETS.get(kernel, {}).get(dtype))


def test_against_a_plain_read(race, report):
    inputs = tensors.inputs(1 << 25, torch.float32)
    result = race({"kernel": tensors.fused(inputs), "sum": tensors.over(inputs, torch.sum)}, 100)
    report("32M float32: time against torch.sum", result.ratio("kernel", "sum"), at_most=1.8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", SIZES[1:])
def test_awkward_tensors(race, report, dtype, size):
    inputs = {
        data: tensors.inputs(size, DTYPES[dtype], data)
        for data in ("normal", "constant", "tiny gradients", "a NaN in every row")
    }
    inputs |= {
        name: tensors.inputs(size, DTYPES[dtype], layout=name)
        for name in ("rows of 64", "rows of 768")
    }
    result = race({name: tensors.fused(x) for name, x in inputs.items()}, 40)
    ratio, name = max((result.ratio(name, "normal"), name) for name in list(inputs)[1:])
    report(
        f"{size >> 20}M {dtype}: the slowest awkward tensor ({name}) against dense normal data",
        ratio,
        at_most=2,
    )
