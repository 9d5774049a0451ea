# Each target installs what it needs into .venv. Pass pytest or benchmark arguments as ARGS="...".

PYTHON ?= python3
GPU_PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin

.PHONY: test stress install-check demo bench lint format gpu-check

test: .venv/dev-installed
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

# One at a time, since some measure time and memory.
stress: .venv/dev-installed
	$(BIN)/python -m pytest -m stress tests/stress $(ARGS)

# Installs from a wheel and from the last commit's Git URL, each in a new environment.
install-check:
	PYTHON=$(PYTHON) .ci/install-check

demo: .venv/demo-installed
	$(BIN)/python examples/demo.py $(ARGS)

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev-installed
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

# Installs nothing: it uses the PyTorch and Triton that the GPU machine already has.
gpu-check:
	PYTHONPATH=src TRITON_INTERPRET=0 $(GPU_PYTHON) -m tests.gpu.check $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/%-installed: requirements-%.txt pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -r $<
	touch $@
