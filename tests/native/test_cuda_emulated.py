"""The CUDA source that ships, and its launcher, on the CPU under sanitizers."""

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


def five_blocks():
    return [Case("five blocks", (torch.randn(40_001) * 5).bfloat16()[1:])]


@pytest.mark.parametrize("processors", ["1", "132"])
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.slow
def test_under_address_sanitizer(drivers, group, processors):
    """With one multiprocessor each thread takes many runs, and with many it takes one."""
    harness.check([drivers["address"], processors], cases(group))


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.slow
def test_under_thread_sanitizer(drivers, group):
    """Ordering hardly depends on the values, and each launch is slow here, so a sample serves."""
    harness.check([drivers["thread"], "2"], cases(group)[::7])


def test_more_blocks_than_the_last_one_has_threads(drivers):
    x = torch.randn(8192 * 700 + 3) + torch.linspace(-4, 4, 8192 * 700 + 3)
    harness.check([drivers["address"], "600"], [Case("701 blocks", x), Case("1,024", x[::2])])


@pytest.mark.parametrize("loss_scale", [1.0, 2.0**7, 0.0])
def test_repeated_scaled_and_switched_off_launches(drivers, loss_scale):
    harness.check([drivers["thread"], "3"], five_blocks(), calls=3, loss_scale=loss_scale)


def test_results_repeat_to_the_bit_whichever_block_is_last(drivers):
    output = harness.run([drivers["address"], "3"], five_blocks() * 8).stdout
    assert output
    assert output == output[: len(output) // 8] * 8


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("tables.cuh", "0, 0, 0, 0};\n  }\n  __syncthreads();", "0, 0, 0, 0};\n  }"),
        ("finish.cuh", "= found;\n    __syncthreads();", "= found;"),
        (
            "finish.cuh",
            "take_ticket(&scratch->tickets[team.ticket], team.blocks - 1)",
            "atomicAdd(&scratch->tickets[team.ticket], 1u)",
        ),
    ],
    ids=["no barrier after clearing", "no barrier in the reduction", "relaxed ticket"],
)
@pytest.mark.slow
def test_a_planted_race_is_caught(tmp_path, file, right, wrong):
    csrc = shutil.copytree(harness.CSRC, tmp_path / "csrc")
    source = (csrc / "cuda" / file).read_text()
    assert source.count(right) == 1
    (csrc / "cuda" / file).write_text(source.replace(right, wrong))
    driver = harness.build_emulated_cuda(tmp_path / "racy", harness.THREAD, csrc)
    assert b"ThreadSanitizer: data race" in harness.run([driver, "3"], five_blocks()).stderr


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_channels_and_masks(drivers, sanitizer):
    harness.check_masks([drivers[sanitizer], "2"])
    harness.check_channels([drivers[sanitizer], "2"])
