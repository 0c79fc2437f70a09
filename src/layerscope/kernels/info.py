"""What is in use on this machine."""

from __future__ import annotations

import platform
from typing import Any

import torch

from .. import __version__
from . import _native, cuda, dispatch


def info() -> dict[str, Any]:
    """The kernels in use, versions, and the reason for any fallback. It does not start CUDA.

    >>> info()["cpu"] in ("avx512", "avx2", "portable", "torch")
    True
    """
    fallbacks = {}
    if dispatch.cpu_kernel() == "torch":
        fallbacks["cpu"] = "LAYERSCOPE_CPU asks for it"
    if not _native.CUDA_ARCHITECTURES or torch.version.hip:
        fallbacks["cuda"] = cuda.why_unusable(0)
    elif torch.cuda.is_initialized():
        device = torch.cuda.current_device()
        if reason := cuda.why_unusable(device):
            fallbacks[f"cuda:{device}"] = reason
    return {
        "layerscope": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "cpu": dispatch.cpu_kernel(),
        "cpu_kernels": dispatch.cpu_kernels(),
        "cpu_threads": torch.get_num_threads() if _native.OPENMP else 1,
        "cuda_architectures": [f"sm_{number}" for number in _native.CUDA_ARCHITECTURES],
        "fallbacks": fallbacks,
    }
