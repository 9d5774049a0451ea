# The oldest versions that keepbit declares, and the newest that resolve.
name: compat

on:
  schedule:
    - cron: "23 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compat:
    runs-on: ubuntu-latest
    timeout-minutes: 300
    steps:
      - name: Make room for two sets of CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # The last is the default.
          python-version: |
            3.13
            3.12
            3.11
      - run: make compat
