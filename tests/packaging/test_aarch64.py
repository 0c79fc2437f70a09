"""The portable kernel, cross-compiled and run under qemu-user, against the same reference."""

import shutil

import pytest

from tests.cases import GROUPS, cases
from tests.native import harness

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    assert shutil.which(COMPILER), "install Debian's g++-aarch64-linux-gnu"
    assert shutil.which(EMULATOR), "install Debian's qemu-user"
    flags = ["-O3", "-static", "-Wall", "-Wextra", "-Werror"]
    driver = harness.build_cpu(tmp_path_factory.mktemp("aarch64") / "driver", flags, COMPILER)
    return [EMULATOR, driver, "portable"]


@pytest.mark.parametrize("group", GROUPS)
def test_summaries(command, group):
    harness.check(command, cases(group))


def test_channels(command):
    harness.check_channels(command)
