"""`KEEPBIT_BACKEND=triton`. Triton chooses its interpreter as it is imported, so that takes a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.device import SIMULATED, quick_for

FOLDER = Path(__file__).parent


@pytest.fixture(autouse=True)
def simulator():
    """The interpreter needs none."""


@pytest.mark.skipif(not SIMULATED, reason="this process runs those tests itself")
@pytest.mark.parametrize("marks", quick_for(["interpreted", "compiles and not interpreted"], "interpreted"))
def test_in_the_interpreter(marks):
    command = [sys.executable, "-m", "pytest", str(FOLDER), "-q", "-p", "no:cacheprovider", "-m", marks]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr
