import pytest

from layerscope.kernels import dispatch

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["avx512", "avx2", "portable", "torch", GPU])
def backend(request):
    """Forces one kernel, and gives the device that its tensors belong on."""
    if request.param == "cuda":
        yield "cuda"
        return
    if request.param not in dispatch.cpu_kernels():
        pytest.skip(f"this processor has no {request.param}")
    before = dispatch.cpu_kernel()
    dispatch.use_cpu_kernel(request.param)
    yield "cpu"
    dispatch.use_cpu_kernel(before)


@pytest.fixture(params=["cpu", GPU])
def device(request):
    return request.param
