PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# Processes share the cores, so their libraries get one thread each.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

PROGRAMS := build/programs
export PATH := $(PATH):$(abspath $(PROGRAMS))/bin

.PHONY: demo programs test test-slow lint bench gpu-check

demo: $(INSTALLED)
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

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
