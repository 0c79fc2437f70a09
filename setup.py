"""Builds the extension: C++ always, CUDA when nvcc is found. It needs no torch.

LAYERSCOPE_CUDA                 auto (default), 1 to fail without nvcc, 0 to leave CUDA out
LAYERSCOPE_CUDA_ARCHITECTURES   such as "80,90"; by default one for each generation that nvcc knows
LAYERSCOPE_WERROR               1 to make warnings and register spills errors
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import setup

# Machine code for X.0 also runs on X.y; any other device compiles the PTX of the first.
GENERATIONS = ("75", "80", "90", "100", "120")
WERROR = os.environ.get("LAYERSCOPE_WERROR") == "1"


def find_nvcc() -> str | None:
    choice = os.environ.get("LAYERSCOPE_CUDA", "auto")
    if choice not in ("auto", "0", "1"):
        sys.exit(f"LAYERSCOPE_CUDA is {choice!r}; expected auto, 0 or 1")
    if choice == "0":
        return None
    nvcc = shutil.which("nvcc") or shutil.which(f"{os.environ.get('CUDA_HOME', '')}/bin/nvcc")
    if nvcc is None and choice == "1":
        sys.exit("LAYERSCOPE_CUDA=1, but nvcc is neither on PATH nor in $CUDA_HOME/bin")
    return nvcc


def architectures(nvcc: str) -> list[str]:
    if chosen := os.environ.get("LAYERSCOPE_CUDA_ARCHITECTURES"):
        return chosen.replace(",", " ").split()
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    return [number for number in GENERATIONS if f"sm_{number}" in known]


def library_folders(nvcc: str) -> list[str]:
    """Asks nvcc where it would link from, since the nvcc on PATH may be a wrapper script."""
    plan = subprocess.check_output(
        [nvcc, "--dryrun", "none.o"], text=True, stderr=subprocess.STDOUT
    )
    words = plan.replace('"', " ").split()
    return sorted({word[2:] for word in words if word.startswith("-L")})


class BuildWithCuda(build_ext):
    def build_extension(self, extension: Pybind11Extension) -> None:
        if nvcc := find_nvcc():
            self.add_cuda(extension, nvcc)
        self.force = True  # the switches above are inputs that timestamps do not show
        super().build_extension(extension)

    def add_cuda(self, extension: Pybind11Extension, nvcc: str) -> None:
        numbers = architectures(nvcc)
        output = Path(self.build_temp, "accumulate_cuda.o")
        output.parent.mkdir(parents=True, exist_ok=True)
        command = [nvcc, "-c", "csrc/cuda/accumulate.cu", "-o", str(output), "-std=c++17", "-O3"]
        command += ["--fmad=false", "--threads=0"]
        command += ["-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off,-Wall,-Wextra"]
        command += [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
        command += [f"-gencode=arch=compute_{numbers[0]},code=compute_{numbers[0]}"]
        if WERROR:
            command += ["-Werror=all-warnings", "-Xcompiler=-Werror"]
            command += ["-Xptxas=--warn-on-spills,--warning-as-error"]
        subprocess.run(command, check=True)
        extension.extra_objects.append(str(output))
        extension.define_macros.append(("LAYERSCOPE_CUDA_ARCHITECTURES", ",".join(numbers)))
        extension.library_dirs += library_folders(nvcc)
        extension.libraries += ["cudart_static", "rt", "dl", "pthread"]
        # Keeps this copy of the CUDA runtime apart from torch's.
        extension.extra_link_args.append("-Wl,--exclude-libs,ALL")


# Apple's compiler has no OpenMP, so there the kernel runs on one thread.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
# A contracted multiply-add would move values that lie next to a bin's edge.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra"]

with ParallelCompile():
    setup(
        ext_modules=[
            Pybind11Extension(
                "layerscope.kernels._native",
                ["csrc/module.cpp", *sorted(map(str, Path("csrc/cpu").glob("*.cpp")))],
                cxx_std=17,
                extra_compile_args=FLAGS + OPENMP + (["-Werror"] if WERROR else []),
                extra_link_args=list(OPENMP),
            )
        ],
        cmdclass={"build_ext": BuildWithCuda},
    )
