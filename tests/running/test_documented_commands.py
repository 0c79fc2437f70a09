"""The shell examples in the docs. All go through the real parser, and the local ones also run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from layerscope.cli.parser import new_parser
from tests.test_docs import PAGES, blocks

# The first group needs a cluster, a service or another launcher. The second is slow, and has tests
# of its own.
NOT_RUN = re.compile(
    r"s3://|--cluster|--nnodes|--nproc-per-node 8|mpirun|accelerate|curl|"
    r"layerscope (bench|selftest)|examples/|out/gpt|^(pip|make|tests/stand_in/run) "
)
TRAIN = """
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(20):
    model(torch.randn(32, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def commands(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines()]


def local_commands(page):
    return [line for line in commands(page) if not NOT_RUN.search(line)]


@pytest.mark.parametrize(
    "line",
    [line for page in PAGES for line in commands(page) if "layerscope " in line.split("#")[0]],
)
def test_the_parser_accepts(line):
    words = shlex.split(line, comments=True)
    new_parser().parse_args(words[words.index("layerscope") + 1 :])


@pytest.mark.parametrize("page", [page for page in PAGES if local_commands(page)])
def test_the_commands_of_a_page_run_in_order(page, tmp_path, run_directory):
    (tmp_path / "your").mkdir()
    for script in ("train.py", "your/module.py"):
        (tmp_path / script).write_text(TRAIN)
    (tmp_path / "launch.sh").write_text("python train.py\n")
    shutil.copytree(run_directory, tmp_path / "RUN")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    for line in local_commands(page):
        done = subprocess.run(
            line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, (line, done.stderr)
        assert "Traceback" not in done.stderr
