"""Builds what ships, and runs the README's first example from it, outside the checkout.

Each install goes to a folder of its own and borrows its dependencies, which would take minutes to
install. every_install.sh does the same in whole new environments.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.test_docs import ROOT, blocks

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
        "-c", blocks("README.md", "python")[0] + REPORT, cwd=folder, PYTHONPATH=str(folder / "site")
    )
    info = json.loads(output.splitlines()[-1])
    assert info["file"].startswith(str(folder))
    assert (folder / "activations.png").stat().st_size > 10_000
    return info


@pytest.fixture(scope="module")
def without_nvcc(tmp_path_factory):
    """An nvcc that fails comes first on the path, so any use of it would end the build."""
    folder = tmp_path_factory.mktemp("bin")
    (folder / "nvcc").symlink_to(shutil.which("false"))
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "CUDA_HOME": str(folder)}


@pytest.fixture(scope="module")
def dist(tmp_path_factory, without_nvcc):
    """The wheel is built from the sdist, so a file missing from that fails here."""
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--outdir", folder, **without_nvcc)
    return folder


def test_the_wheel(dist, tmp_path, without_nvcc):
    (wheel,) = dist.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"layerscope/py.typed", "layerscope/kernels/_native.pyi"} <= set(names)
    assert sum(".so" in name for name in names) == 1  # no OpenMP runtime beside torch's
    info = first_example_from(wheel, tmp_path)
    assert {"sm_75", "sm_90", "sm_120"} <= set(info["cuda_architectures"])
    assert info["cpu"] != "torch"

    (extension,) = (tmp_path / "site").rglob("*.so")
    assert "libcud" not in subprocess.check_output(["ldd", extension], text=True)
    installed = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site"), **without_nvcc}
    for options in ([], ["--compile-for", "sm_90"]):
        assert json.loads(python("-m", "layerscope", "selftest", "--json", *options, **installed))[
            "ok"
        ]
    assert "[dead]" in python(ROOT / "examples/digits.py", "--steps", "40", **installed)


def test_the_sdist_keeps_the_switches_that_it_was_built_with(dist, tmp_path, without_nvcc):
    switches = {"LAYERSCOPE_CUDA": "1", "LAYERSCOPE_CUDA_ARCHITECTURES": "80,90"}
    info = first_example_from(*dist.glob("*.tar.gz"), tmp_path, **without_nvcc, **switches)
    assert info["cuda_architectures"] == ["sm_80", "sm_90"]
