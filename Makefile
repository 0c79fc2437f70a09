# Each target does its own set-up, in .venv. The GPU targets in gpu.mk use the Python at hand.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f) setup.py
CXX_FILES := $(shell find csrc tests benchmarks -type f \( -name '*.cpp' -o -name '*.h' -o -name '*.inl' -o -name '*.cu*' \))
STAND_IN := PYTHONPATH=$(CURDIR)/src tests/stand_in/run .venv-integrations/bin/python
export MPLBACKEND := Agg
# The tests start hundreds of Python processes, which would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-frameworks test-scripts test-bucket test-stand-in test-integrations test-zoo test-package test-architectures lint lint-cuda format bench clean

# Threads that spin while they wait slow the tests badly on a shared machine.
test test-slow test-scripts test-bucket test-stand-in test-integrations test-frameworks test-zoo: export OMP_WAIT_POLICY := passive

.venv/tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

.venv/installed: .venv/tools pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@

# Apart from .venv, and on another torch, so that both releases are tested. It uses the same build.
.venv-integrations/installed: requirements-integrations.txt
	$(PYTHON) -m venv .venv-integrations
	.venv-integrations/bin/pip install --quiet -r requirements-integrations.txt
	.venv-integrations/bin/pip install --quiet --no-deps --ignore-requires-python cmn-ai==0.2.0
	.venv-integrations/bin/pip install --quiet --no-deps megatron-core==0.16.1 torchtitan==0.4.0 spmd_types==0.3.1
	touch $@

.DEFAULT_GOAL := demo
include gpu.mk

demo: .venv/installed
	$(BIN)/python examples/digits.py

test: .venv/installed
	$(BIN)/pytest -m "not gpu and not slow" --numprocesses 2 --dist loadfile

# The kernels under sanitizers, and the longest sweeps.
test-slow: .venv/installed
	$(BIN)/pytest -m "slow and not gpu" --numprocesses 2 --dist loadfile

# Whole scripts: the examples, and others under `layerscope run`.
test-scripts: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/running

# Servers for S3, Azure and Google Cloud Storage. This needs micromamba and npm.
.venv-stores/installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-stores --channel conda-forge minio-server minio-client
	npm install --global --prefix .venv-stores --ignore-scripts --no-audit --no-fund --loglevel error azurite@3.35.0
	touch $@

test-bucket: .venv/installed .venv-stores/installed
	PATH="$(CURDIR)/.venv-stores/bin:$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest --numprocesses 3 --dist worksteal tests/bucket

# A copy of .venv-integrations, made of links, without the packages that a GPU machine tends to lack.
.venv-offline/installed: .venv-integrations/installed
	$(PYTHON) -m venv --clear --without-pip .venv-offline
	ln -s $(CURDIR)/.venv-integrations/lib/python*/site-packages/* .venv-offline/lib/python*/site-packages
	cd .venv-offline/lib/python*/site-packages && rm -f $(addsuffix *,$(CARRIED) nbclient)
	touch $@

# `make test-gpu` as an offline machine runs it, on a real CUDA build of torch over a stand-in for
# the CUDA runtime. compute-sanitizer needs a real device, so its workload runs without it.
test-stand-in: .venv/installed .venv-offline/installed $(WHEELS)
	PIP_NO_INDEX=1 $(MAKE) test-gpu PYTHON='tests/stand_in/run .venv-offline/bin/python' \
	  GPU_RESULTS=out/stand-in GPU_SECONDS=1800 GPU_WORKERS=2 GPU_TESTS=tests/stand_in SANITIZERS=none

test-integrations: .venv/installed .venv-integrations/installed
	PYTHONPATH=src .venv-integrations/bin/pytest -m "not gpu" --numprocesses 2 --dist loadfile tests/integrations

# DeepSpeed, Megatron Core, FSDP, torchtitan and pipelines. Each job takes two cores for its two ranks.
test-frameworks: .venv/installed .venv-integrations/installed
	PYTHONPATH=src .venv-integrations/bin/pytest -m "not gpu" tests/frameworks

# The wide sweeps: public models, the trainings that diagnosis was tuned on, an interrupt at every
# point, and ten times the seeds.
test-zoo: .venv/installed .venv-integrations/installed
	OMP_NUM_THREADS=1 PYTHONPATH=src .venv-integrations/bin/pytest --numprocesses 2 tests/zoo/test_architectures.py
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 tests/zoo/test_tuned_trainings.py tests/zoo/test_interrupts.py
	LAYERSCOPE_TEST_SEEDS=120 $(BIN)/pytest --numprocesses 4 tests/recording/test_random_lives.py tests/recording/test_views.py

# Needs Debian's g++-aarch64-linux-gnu, libsimde-dev and qemu-user.
test-package: .venv/installed
	$(BIN)/pytest tests/packaging

ARCHITECTURES := 75 80 86 89 90 100 120

test-architectures: .venv/installed
	$(BIN)/layerscope selftest $(ARCHITECTURES:%=--compile-for sm_%)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	LAYERSCOPE_WERROR=1 $(BIN)/python setup.py --quiet build_ext --build-lib build/lint

# The one target that needs nvcc, whose warnings NVRTC lacks. A register that spills is an error.
lint-cuda: .venv/installed
	mkdir -p build/lint
	$(BIN)/python -c "from layerscope.kernels import _native; print(*range(len(_native.CUDA_KERNELS)))" \
	| xargs -n 1 | xargs -P 2 -I {} nvcc -fatbin csrc/cuda/kernels.cu -o build/lint/{}.fatbin \
	  -std=c++17 --fmad=false -DLAYERSCOPE_KERNEL={} -DLAYERSCOPE_NAME=kernel \
	  $(foreach n,$(ARCHITECTURES),-gencode=arch=compute_$(n),code=sm_$(n)) \
	  -Werror=all-warnings -Xptxas=--warn-on-spills,--warning-as-error

format: .venv/tools
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix .

bench: .venv/installed .venv-integrations/installed
	$(BIN)/pytest benchmarks -m "not gpu"
	PYTHONPATH=src .venv-integrations/bin/pytest benchmarks/integrations
	$(STAND_IN) -m pytest benchmarks/stand_in
	$(BIN)/python benchmarks/publish.py

clean:
	rm -rf .venv .venv-* .whl build dist out src/*.egg-info src/layerscope/kernels/*.so src/layerscope/kernels/_source
