PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
# One thread a worker: OpenMP's threads spin, and slow each other many times over when they share a core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist loadfile -p no:benchmark
INSTALL := $(BIN)/python -m pip install --quiet

BUILD_FILES := setup.py CMakeLists.txt
CUDA_SOURCES := $(shell find csrc -type f -path 'csrc/cuda/*')
CPU_SOURCES := $(filter-out $(CUDA_SOURCES),$(shell find csrc -type f))
DEV := $(VENV)/dev.stamp build/cpu.stamp build/cuda.stamp

# The oldest torch that fastlin supports, and a few of the tests that depend most on its release.
OLDEST := $(VENV)-oldest
OLDEST_TORCH := $(shell sed -n 's/^dependencies = .*"torch>=\([0-9.]*\).*/torch==\1.*/p' pyproject.toml)
OLDEST_TESTS := tests/api/test_export.py tests/operators/test_replay.py tests/tape \
	tests/api/test_defaults.py::test_intervals_cover_in_any_units \
	tests/jacobian/test_sketched.py::test_rows_match_dense
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# pip does not compile every module it installs, so Python must be free to cache those it uses.
unexport PYTHONDONTWRITEBYTECODE

# Only these files are collected, since the others' imports are slow.
GPU_TESTS := $(shell grep -rlE --include='test_*.py' 'mark\.(gpu|stand_in)' tests)

.PHONY: setup test test-kernels test-stand-in test-oldest test-package test-native demo lint site bench bench-kernels
.NOTPARALLEL:

test: $(DEV)
	$(PYTEST) tests -m "not kernels and not stand_in"

test-kernels: $(DEV)
	$(PYTEST) tests -m kernels

test-stand-in: $(DEV)
	$(PYTEST) --stand-in -m "gpu or stand_in" $(GPU_TESTS)

test-oldest: $(OLDEST)/torch.stamp build/cpu.stamp
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest -q -p no:benchmark -p no:cacheprovider $(OLDEST_TESTS)
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest -q -p no:benchmark -p no:cacheprovider \
		--stand-in tests/runtime/test_stand_in.py

setup: $(DEV)

# The wheel, the sdist and a git URL, each installed and run outside the checkout.
test-package: $(VENV)/dev.stamp
	$(BIN)/python -m pytest tests/install/check_package.py

# The CPU kernels on Arm and under sanitizers. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-native: $(VENV)/dev.stamp
	$(BIN)/python -m pytest tests/install/check_native.py

demo: $(VENV)/demo.stamp build/cpu.stamp
	$(BIN)/python examples/digits.py

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Any warning fails it: a broken link, a page that is not listed, or a malformed docstring.
site: $(VENV)/dev.stamp
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --doctree-dir build/doctrees docs build/site

bench: $(DEV)
	$(BIN)/python -m bench

bench-kernels: $(DEV)
	$(BIN)/python -m bench study kernels

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the project with the extra that names the stamp.
$(VENV)/%.stamp: pyproject.toml | $(BIN)/python
	FASTLIN_EXTENSIONS= $(BIN)/python -m pip install --no-compile --editable ".[$*]"
	touch $@

# Only torch is installed. The rest comes from $(VENV), but for torchvision, which is tied to its
# torch. NVIDIA's libraries, 3 GB, are downloaded too only if those in $(VENV) do not serve.
$(OLDEST)/torch.stamp: $(VENV)/dev.stamp
	$(BIN)/python -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --no-compile --no-deps "$(OLDEST_TORCH)"
	{ $(BIN)/python $(SITE); echo 'import sys; sys.modules["torchvision"] = None'; } \
		>"$$($(OLDEST)/bin/python $(SITE))/shared.pth"
	$(OLDEST)/bin/python -c 'import torch' \
		|| $(OLDEST)/bin/python -m pip install --quiet --no-compile "$(OLDEST_TORCH)"
	touch $@

build/cpu.stamp: $(CPU_SOURCES)
build/cuda.stamp: $(CUDA_SOURCES)
build/cpu.stamp build/cuda.stamp: build/%.stamp: $(BUILD_FILES) | $(BIN)/python
	FASTLIN_EXTENSIONS=$* $(INSTALL) --no-deps --editable .
	mkdir -p build && touch $@
