PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

PROGRAMS := build/programs
export PATH := $(PATH):$(abspath $(PROGRAMS))/bin

.PHONY: demo programs test lint bench bench-archives bench-country bench-fitting bench-networks bench-products soak gpu-check

demo: $(INSTALLED)
	$(BIN)/mapper demo demo

# Tests skip what needs these where they are missing.
programs: $(PROGRAMS)

$(PROGRAMS):
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge libpdal-core seaweedfs

test: $(INSTALLED)
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python benchmarks/throughput.py build/bench $(BENCH_OPTIONS)
	PYTHONPATH=tests $(BIN)/python benchmarks/accuracy.py build/accuracy

bench-archives: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python benchmarks/archives.py build/bench $(BENCH_OPTIONS)

bench-country: $(INSTALLED) $(PROGRAMS)
	PYTHONPATH=tests $(BIN)/python benchmarks/country.py build/bench $(BENCH_OPTIONS)
	PYTHONPATH=tests $(BIN)/python benchmarks/costs.py build/bench $(BENCH_OPTIONS)

bench-products: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python benchmarks/products.py build/bench $(BENCH_OPTIONS)
	PYTHONPATH=tests $(BIN)/python benchmarks/intervals.py

soak: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python benchmarks/soak.py

bench-fitting: $(INSTALLED)
	$(BIN)/python benchmarks/fitting_speed.py build/fitting $(BENCH_OPTIONS)

bench-networks: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python benchmarks/network_speed.py build/networks $(BENCH_OPTIONS)
	$(BIN)/python benchmarks/network_accuracy.py build/network-accuracy

# Installs nothing. $(PYTHON) needs only torch, Triton, NumPy, numba, safetensors and pytest.
gpu-check:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU.')"
	$(PYTHON) -m pytest tests/gpu tests/test_network_parity.py
	PYTHONPATH=.:tests $(PYTHON) benchmarks/gpu_speed.py $(BENCH_OPTIONS)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
