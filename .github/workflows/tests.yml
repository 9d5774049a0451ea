name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call: # before a release
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint docs PYTHON=python3.11

  test:
    name: test (${{ matrix.os }}, ${{ matrix.python }})
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest]
        python: ["3.11", "3.12", "3.13"]
        include:
          - os: macos-15 # arm64
            python: "3.12"
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    env:
      PIP_NO_CACHE_DIR: "1" # PyTorch's CUDA libraries would fill the disk a second time
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make test PYTHON=python${{ matrix.python }}

  # The Makefile expects a Unix environment's layout, so this job does without it.
  windows:
    runs-on: windows-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install "pip>=25.1"
      - run: python -m pip install --constraint constraints.txt --group dev --editable ".[flax,pyg,transformers]"
      - run: keepbit info
      - run: python -m pytest -n 2 --dist worksteal tests/operators tests/cpu tests/models
