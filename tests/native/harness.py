"""Builds driver.cpp and checks what it computes against the reference."""

import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import torch

from layerscope.kernels import _native, channels, rows
from layerscope.kernels.binning import Binning
from layerscope.kernels.gate import DTYPE_CODES
from tests.cases import channel_cases
from tests.reference import assert_channels, assert_summarizes

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
ADDRESS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
THREAD = ["-fsanitize=thread"]


def build(output, sources, flags, compiler="g++"):
    common = ["-std=c++17", "-O1", "-g1", "-ffp-contract=off", "-pthread", f"-I{CSRC}"]
    subprocess.run(
        [compiler, *common, *flags, HERE / "driver.cpp", *sources, "-o", output], check=True
    )
    return output


def build_cpu(output, flags, compiler="g++"):
    return build(output, sorted(CSRC.glob("cpu/*.cpp")), ["-fopenmp", *flags], compiler)


def build_emulated_cuda(output, flags, csrc=CSRC):
    sources = ["-x", "c++", csrc / "cuda/accumulate.cu"]
    return build(output, sources, ["-DEMULATE_CUDA", f"-I{HERE / 'emulator'}", *flags])


def encode(case, calls, factor, by_channel):
    x = case.x
    span = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True)) + 1
    data = (
        x.as_strided((span if x.numel() else 0,), (1,)).clone().view(torch.uint8).numpy().tobytes()
    )
    integers = DTYPE_CODES[x.dtype], x.ndim, case.bins, calls, x.data_ptr() % 64, len(data)
    header = struct.pack("7q3d", *integers, by_channel, *case.bins_range, factor)
    return header + struct.pack(f"{2 * x.ndim}q", *x.shape, *x.stride()) + data


def run(command, cases, calls=1, factor=1.0, by_channel=False):
    request = b"".join(encode(case, calls, factor, by_channel) for case in cases)
    environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"}
    return subprocess.run(command, input=request, capture_output=True, env=environment, timeout=900)


def check(command, cases, calls=1, factor=1.0):
    """A factor of 0 switches the kernel off."""
    result = run(command, cases, calls, factor)
    assert result.returncode == 0, result.stderr.decode()
    words = np.frombuffer(result.stdout, np.int64)
    for name, x, bins, bins_range in cases:
        row, words = np.split(words, [_native.row_words(bins)])
        x = x if factor == 1 else x.float() * factor if factor else x[:0]
        summary = rows.read_rows(row, Binning(bins, *bins_range))
        assert_summarizes(summary, [x] * calls if calls > 1 else x, bins, bins_range, note=name)


def check_channels(command):
    result = run(command, channel_cases(), calls=2, by_channel=True)
    assert result.returncode == 0, result.stderr.decode()
    words = np.frombuffer(result.stdout, np.int64).reshape(-1, channels.WORDS)
    for name, x, *_ in channel_cases():
        totals, words = np.split(words, [len(x)])
        assert_channels(channels.read_totals(totals), [x, x], 0, note=name)
