# The oldest versions that keepbit declares, the locked ones, and the newest that resolve.
name: compat

on:
  schedule:
    - cron: "23 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compat:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { versions: oldest, python: "3.11" }
          - { versions: locked, python: "3.12" }
          - { versions: newest, python: "3.13" }
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - name: Make room for CUDA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make compat-${{ matrix.versions }}
