import os
import subprocess
import sys

import pytest

from tests.test_docs import ROOT, programs

# DeepSpeed needs a launcher, so its example runs in tests/frameworks.
PROGRAMS = {
    page: program
    for page, program in programs(with_frameworks=True).items()
    if "import deepspeed" not in program
}


@pytest.mark.parametrize("page", PROGRAMS)
def test_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(PROGRAMS[page])
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    offline |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")}
    environment = os.environ | offline | {"PYTHONPATH": str(ROOT / "src")}
    command = [sys.executable, "example.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "layerscope:" not in done.stderr
