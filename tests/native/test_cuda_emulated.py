"""The CUDA source that ships, launcher included, run on the CPU."""

import shutil

import pytest
import torch

from tests.cases import GROUPS, Case, cases
from tests.native import harness


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    flags = {"address": harness.ADDRESS, "thread": harness.THREAD}
    return {name: harness.build_emulated_cuda(folder / name, flags[name]) for name in flags}


def two_blocks():
    return [Case("two blocks", (torch.randn(40_001) * 5).bfloat16()[1:])]


@pytest.mark.parametrize("group", GROUPS)
def test_under_address_sanitizer(drivers, group):
    harness.check([drivers["address"]], cases(group))


@pytest.mark.parametrize("group", GROUPS)
def test_under_thread_sanitizer(drivers, group):
    """Ordering hardly depends on the values, and each launch is slow here, so a sample serves."""
    harness.check([drivers["thread"]], cases(group)[::7])


@pytest.mark.parametrize("factor", [1.0, 2.0**-7, 0.0])
def test_repeated_scaled_and_switched_off_launches(drivers, factor):
    harness.check([drivers["thread"]], two_blocks(), calls=3, factor=factor)


def test_results_repeat_to_the_bit(drivers):
    output = harness.run([drivers["address"]], two_blocks() * 8).stdout
    assert output
    assert output == output[: len(output) // 8] * 8


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("tables.clear();\n  __syncthreads();", "tables.clear();"),
        ("= sums;\n    __syncthreads();", "= sums;"),
        ("memory_order_acq_rel", "memory_order_relaxed"),
    ],
    ids=["no barrier after clearing", "no barrier in the reduction", "relaxed ticket"],
)
def test_a_planted_race_is_caught(tmp_path, right, wrong):
    kernels = shutil.copytree(harness.CSRC, tmp_path / "csrc") / "cuda/kernels.cuh"
    source = kernels.read_text()
    assert source.count(right) == 1
    kernels.write_text(source.replace(right, wrong))
    driver = harness.build_emulated_cuda(tmp_path / "racy", harness.THREAD, tmp_path / "csrc")
    assert b"ThreadSanitizer: data race" in harness.run([driver], two_blocks(), calls=3).stderr


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_channels(drivers, sanitizer):
    harness.check_channels([drivers[sanitizer]])
