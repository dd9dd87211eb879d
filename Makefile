PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

.PHONY: demo test quick lint models timing bench results

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: lint
	$(PYTEST)

quick: lint
	$(PYTEST) -m "not toolchain and not download"

models: .venv/.dev
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.large_model
	$(BIN)/python examples/generate.py
	$(BIN)/python examples/generate_compiled.py

timing: .venv/.demo
	$(BIN)/python -m benchmarks.calibration
	$(BIN)/python -m benchmarks.tuning
	$(BIN)/python -m benchmarks.serving

bench: .venv/.demo build/peers/.installed
	$(BIN)/python -m benchmarks.peers

results: .venv/.dev build/peers/.installed
	$(BIN)/python -m benchmarks.results

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

# One at a time: a peer that will not install is then only reported, and torch cannot pin another Triton.
build/peers/.installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv build/peers
	-xargs -n 1 build/peers/bin/pip install -q < $< && touch $@
