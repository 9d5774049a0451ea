# Each target installs what it needs into VENV. Pass pytest or benchmark arguments as ARGS="...".

PYTHON ?= python3
VENV ?= .venv
GPU_PYTHON ?= python3
WORKERS ?= 2
SEED ?= $(shell date +%s)
GPU_SHARE ?= 0.04
BIN := $(VENV)/bin
COMPAT := compat-oldest compat-locked compat-newest
EXTRAS := flax,pyg,transformers

# The tests start many processes, and without stored bytecode each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test stress compat $(COMPAT) windows-check lock install-check dist demo docs bench lint format gpu-check gpu-check-tests gpu-check-benchmark

test: $(VENV)/dev-installed
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

# SEED draws the property tests' examples, and a share of the GPU kernels' cases. GPU_SHARE=1 takes hours.
stress: $(VENV)/dev-installed
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal -m "stress or hypothesis" --gpu-share=$(GPU_SHARE) \
		--hypothesis-profile=fresh --hypothesis-seed=$(SEED) $(ARGS)

# The tests on Python 3.11 with the oldest versions that pyproject.toml declares, on 3.12 with the locked ones,
# and on 3.13 with the newest. It downloads gigabytes.
compat: $(COMPAT)

$(COMPAT): compat-%: $(VENV)/tools-installed
	UV=$(BIN)/uv .ci/compat $* -n $(WORKERS) --dist worksteal $(ARGS)

windows-check:
	.ci/windows-check $(ARGS)

# Moves every version in the lock file to the newest that the requirements allow.
lock: $(VENV)/tools-installed
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --extra $(EXTRAS) --group dev --group tools \
		pyproject.toml -o constraints.txt

# Installs from a wheel and from the last commit's Git URL, each in a new environment.
install-check:
	PYTHON=$(PYTHON) .ci/install-check

# Builds the source archive, and the wheel from that, and checks what a package index will show of them.
dist: $(VENV)/tools-installed
	rm -rf dist
	$(BIN)/uv build --quiet --python $(BIN)/python
	$(BIN)/twine check --strict dist/*

demo: $(VENV)/demo-installed
	$(BIN)/python examples/demo.py $(ARGS)

docs: $(VENV)/dev-installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

bench: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/dev-installed
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

# Installs nothing: it uses the PyTorch and Triton that the GPU machine already has.
gpu-check:
	$(MAKE) --jobs=1 --keep-going gpu-check-tests gpu-check-benchmark

gpu-check-tests gpu-check-benchmark: gpu-check-%:
	TRITON_INTERPRET=0 $(GPU_PYTHON) -m tests.gpu.check $* $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo-installed: KEEPBIT := --editable .
$(VENV)/dev-installed: KEEPBIT := --editable ".[$(EXTRAS)]"

# Installs one of pyproject.toml's dependency groups, which pip reads from 25.1 on.
$(VENV)/%-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --constraint constraints.txt --group $* $(KEEPBIT)
	touch $@
