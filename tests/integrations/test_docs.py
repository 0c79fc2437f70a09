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


@pytest.mark.usefixtures("offline_wandb")
@pytest.mark.parametrize("page", PROGRAMS)
def test_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(PROGRAMS[page])
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT / "src")}
    command = [sys.executable, "example.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "layerscope:" not in done.stderr
