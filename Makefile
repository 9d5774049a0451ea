# Each target installs what it needs into VENV. Pass pytest or benchmark arguments as ARGS="...".

PYTHON ?= python3
VENV ?= .venv
GPU_PYTHON ?= python3
WORKERS ?= 2
SEED ?= $(shell date +%s)
BIN := $(VENV)/bin

.PHONY: test stress compat compat-oldest compat-newest windows-check lock install-check demo docs bench lint format gpu-check gpu-check-tests gpu-check-benchmark

test: $(VENV)/dev-installed
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

# One at a time, since some measure time and memory. The property tests run too, on fresh examples,
# and so does every case of the GPU kernels, in the simulator.
stress: $(VENV)/dev-installed
	$(BIN)/python -m pytest -m "stress or hypothesis or compiles" \
		--hypothesis-profile=fresh --hypothesis-seed=$(SEED) $(ARGS)

# The tests on the oldest versions that pyproject.toml declares, and on the newest. It downloads gigabytes.
compat: compat-oldest compat-newest

compat-oldest compat-newest: compat-%: $(VENV)/tools-installed
	UV=$(BIN)/uv .ci/compat $* -n $(WORKERS) --dist worksteal $(ARGS)

windows-check:
	.ci/windows-check $(ARGS)

# Moves every version in the lock file to the newest that the requirements allow.
lock: $(VENV)/tools-installed
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-annotate \
		--no-emit-package keepbit --custom-compile-command "make lock" \
		requirements-dev.txt requirements-tools.txt -o constraints.txt

# Installs from a wheel and from the last commit's Git URL, each in a new environment.
install-check:
	PYTHON=$(PYTHON) .ci/install-check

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

$(VENV)/%-installed: requirements-%.txt pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install -c constraints.txt -r $<
	touch $@
