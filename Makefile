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

# pip does not compile every module it installs, so Python must be free to cache those it uses.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test test-kernels test-package test-native demo lint bench bench-kernels
.NOTPARALLEL:

test: $(DEV)
	$(PYTEST) tests -m "not kernels"

test-kernels: $(DEV)
	$(PYTEST) tests -m kernels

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

build/cpu.stamp: $(CPU_SOURCES)
build/cuda.stamp: $(CUDA_SOURCES)
build/cpu.stamp build/cuda.stamp: build/%.stamp: $(BUILD_FILES) | $(BIN)/python
	FASTLIN_EXTENSIONS=$* $(INSTALL) --no-deps --editable .
	mkdir -p build && touch $@
