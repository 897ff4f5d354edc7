PYTHON ?= python3
# The tests need the Python of .python-version. The demo runs on a later one too.
VENV_PYTHON ?= $(shell command -v python$$(cat .python-version) || echo $(PYTHON))
BIN := .venv/bin
INSTALLED := .venv/installed
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# Processes share the cores, so their libraries get one thread each.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

PROGRAMS := build/programs
export PATH := $(PATH):$(abspath $(PROGRAMS))/bin

.PHONY: demo programs test test-slow lint bench gpu-check

demo: $(BIN)/mapper
	$(BIN)/mapper demo demo

# Tests skip what needs these where they are missing.
programs: $(PROGRAMS)

$(PROGRAMS):
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge libpdal-core seaweedfs

test: $(INSTALLED)
	$(PYTEST)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python benchmarks/everything.py build/bench $(BENCH_OPTIONS)

# Installs nothing. $(PYTHON) needs only torch, Triton, NumPy, numba, safetensors and pytest.
gpu-check:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU.')"
	$(PYTHON) -m pytest -m '' tests/gpu tests/test_network_parity.py
	PYTHONPATH=.:tests $(PYTHON) benchmarks/gpu_speed.py $(BENCH_OPTIONS)

$(BIN)/mapper: pyproject.toml constraints.txt
	$(VENV_PYTHON) -m venv .venv
	$(INSTALL) .

$(INSTALLED): $(BIN)/mapper
	$(INSTALL) '.[dev]'
	touch $@
