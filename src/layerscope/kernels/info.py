"""What is in use on this machine."""

from __future__ import annotations

import platform
from typing import Any

import torch

from .. import __version__
from . import _native, dispatch
from .cuda import cache, compiler


def info() -> dict[str, Any]:
    """The kernels in use, versions, and the reason for any fallback. It does not start CUDA.

    >>> info()["cpu"] in ("avx512", "avx2", "portable", "torch")
    True
    """
    fallbacks = {}
    if dispatch.cpu_kernel() == "torch":
        fallbacks["cpu"] = "LAYERSCOPE_CPU asks for it"
    architectures = []
    try:
        architectures = compiler.architectures()
    except compiler.Unavailable as reason:
        fallbacks["cuda"] = str(reason)
    if torch.version.hip:
        fallbacks["cuda"] = "this torch drives AMD's GPUs"
    for device, kernels in dispatch.DEVICE_KERNELS.items():
        if isinstance(kernels, str):
            fallbacks[str(device)] = kernels
        else:
            fallbacks |= {f"{device} {name}": why for name, why in kernels.failures.items()}
    return {
        "layerscope": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "cpu": dispatch.cpu_kernel(),
        "cpu_kernels": dispatch.cpu_kernels(),
        "cpu_threads": torch.get_num_threads() if _native.OPENMP else 1,
        "cuda_architectures": [f"sm_{number}" for number in architectures],
        "cuda_cache": str(cache.folder()),
        "fallbacks": fallbacks,
    }
