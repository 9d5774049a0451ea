"""The guides whose libraries change a process on import, each run and checked in a process of its own.

Keras fixes its back end, sets JAX's options and writes a file in its home. TorchRL sets how processes start.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def run_apart(checks, libraries, folder, **settings):
    if missing := [name for name in libraries if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KERAS_")}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", HERE / checks]
    subprocess.run(
        [*command, f"--basetemp={folder / 'checks'}"],
        cwd=folder,
        env=inherited | {"KERAS_HOME": str(folder), **settings},
        check=True,
        timeout=900,
    )


def test_the_guide_to_choosing(tmp_path):
    run_apart("choice_checks.py", ["sb3_contrib", "torchrl", "transformers"], tmp_path)


@pytest.mark.parametrize(("backend", "libraries"), [("jax", ["keras", "equinox"]), ("torch", ["keras"])])
def test_the_guide_to_equinox_and_keras(backend, libraries, tmp_path):
    # Keras runs JAX's operators one by one, so most of the time is XLA's, in compiling each.
    settings = {"KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    run_apart("keras_checks.py", libraries, tmp_path, **settings)
