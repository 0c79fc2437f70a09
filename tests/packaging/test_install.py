"""Builds what ships, and runs the README's first example from it, outside the checkout.

Each install goes to a folder of its own and borrows its dependencies, which would take minutes to
install. every_install.sh does the same in whole new environments.
"""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.test_docs import ROOT, examples

REPORT = """
import json
layerscope.report(history, "report.html")
print(json.dumps(layerscope.info() | {"file": layerscope.__file__}))
"""


def python(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def first_example_from(source, folder, **environment):
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        folder / "site",
        source,
        **environment,
    )
    output = python(
        "-c", examples("README.md")[0] + REPORT, cwd=folder, PYTHONPATH=str(folder / "site")
    )
    info = json.loads(output.splitlines()[-1])
    assert info["file"].startswith(str(folder))
    assert (folder / "activations.png").stat().st_size > 10_000
    return info


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The wheel is built from the sdist, so a file missing from that fails here."""
    folder = tmp_path_factory.mktemp("dist")
    python(
        "-m", "build", "--outdir", folder, LAYERSCOPE_CUDA="1", LAYERSCOPE_CUDA_ARCHITECTURES="90"
    )
    return folder


def test_the_wheel(dist, tmp_path):
    (wheel,) = dist.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"layerscope/py.typed", "layerscope/kernels/_native.pyi"} <= set(names)
    assert sum(".so" in name for name in names) == 1  # no OpenMP runtime beside torch's
    assert first_example_from(wheel, tmp_path)["cuda_architectures"] == ["sm_90"]


def test_the_sdist_where_there_is_no_nvcc(dist, tmp_path):
    folders = [f for f in os.get_exec_path() if not os.path.exists(f"{f}/nvcc")]
    without = {
        "PATH": os.pathsep.join(folders),
        "CUDA_HOME": str(tmp_path),
        "LAYERSCOPE_CUDA": "auto",
    }
    info = first_example_from(*dist.glob("*.tar.gz"), tmp_path, **without)
    assert info["cuda_architectures"] == []
    assert "without nvcc" in info["fallbacks"]["cuda"]
