# A tag such as v0.2.0 is tested, built and published. CONTRIBUTING.md has the steps.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  tests:
    uses: ./.github/workflows/tests.yml

  build:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      PIP_NO_CACHE_DIR: "1" # PyTorch's CUDA libraries would fill the disk a second time
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make dist
      - run: .ci/tag-check "$GITHUB_REF_NAME"
      - run: make install-check
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/keepbit-*
          if-no-files-found: error

  # Only this job may ask for a token, and it runs none of the project's code.
  publish:
    needs: [tests, build]
    runs-on: ubuntu-latest
    timeout-minutes: 10
    environment: release
    permissions:
      id-token: write # trusted publishing
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
