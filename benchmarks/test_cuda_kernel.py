import pytest
import torch

from benchmarks import sass
from layerscope.bench import tensors
from layerscope.bench.timing import Figure
from layerscope.kernels import _native


@pytest.mark.skipif(90 not in _native.CUDA_ARCHITECTURES, reason="built without sm_90")
def test_instructions_in_the_inner_loop(benchmark, report):
    code = benchmark.pedantic(sass.listing, ["packet_kernelILNS_5DtypeE1ELb1E"])
    report(
        "CUDA, sm_90: instructions per bfloat16 element",
        sass.loop_length(code, 64) / 32,
        "{:.1f}",
        at_most=22,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("data", ["normal", "post-ReLU"])
@pytest.mark.parametrize(("dtype", "target"), [(torch.float32, 0.8), (torch.bfloat16, 0.6)])
def test_share_of_the_memory_bandwidth(race, report, dtype, target, data):
    size = 256 << 20
    inputs = tensors.inputs(size // dtype.itemsize, dtype, data, device="cuda")
    jobs = {
        "kernel": tensors.fused(inputs),
        "sum": tensors.over(inputs, torch.sum),
        "torch": tensors.over(inputs, tensors.three_calls),
    }
    result = race(jobs, 30, device="cuda")
    device = torch.cuda.get_device_properties(0)
    peak = 2 * device.memory_clock_rate * 1e3 * device.memory_bus_width / 8  # double data rate
    what = f"{device.name}, 256 MB of {data} {dtype}"
    report(
        f"{what}: share of peak bandwidth",
        Figure.of(size / result.seconds("kernel") / peak),
        "{:.0%}",
        at_least=target,
    )
    report(f"{what}: time against torch.sum", result.ratio("kernel", "sum"))
    report(f"{what}: speed against mean + std + histc", result.ratio("torch", "kernel"))
