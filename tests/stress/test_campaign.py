"""No call crashes, or touches memory outside its arrays, on any processor."""

import json
import mmap
import random
import signal

import numpy as np
import pytest

import keepbit
from tests.stress.children import OTHER_PROCESSORS, python
from tests.stress.guards import CHECKED_HEAP, Arena


def campaign(tmp_path, calls, *options, **environment):
    progress = tmp_path / "progress"
    progress.write_bytes(bytes(8))
    command = "-m", "tests.stress.campaign", "--calls", calls, "--progress", progress, *options
    child = python(*command, **CHECKED_HEAP, **environment)
    assert child.returncode == 0, f"call {np.fromfile(progress, np.int64)[0]} crashed: {child.stderr}"
    outcomes = json.loads(child.stdout.splitlines()[-1])
    assert "failed" not in outcomes, child.stdout
    assert sum(outcomes.values()) == calls and outcomes["judged"] and outcomes["refused"]


def test_a_short_campaign(tmp_path):
    campaign(tmp_path, 500, "--floats", "float32", "--judged", 1)


@pytest.mark.stress
def test_30_000_calls_through_pytorch(tmp_path):
    campaign(tmp_path, 30_000, "--torch")


@pytest.mark.stress
def test_100_000_calls(tmp_path):
    campaign(tmp_path, 100_000)


@pytest.mark.stress
@pytest.mark.parametrize("setting", OTHER_PROCESSORS)
def test_other_processors(tmp_path, setting):
    """Dropout and its mask are judged to the bit."""
    name, value = setting.split("=")
    campaign(tmp_path, 2000, "--floats", "float32", "--judged", 1, **{name: value})


@pytest.mark.parametrize("step", [1, -1])
def test_the_guards_catch_a_kernel_that_reads_one_element_too_far(step):
    script = f"""
import random, resource, numpy, keepbit
from tests.stress.guards import Arena
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
arena = Arena(random.Random(0))
for _ in range(20):
    x = arena.empty(9, "float32", steps=[{step}])
    keepbit.masked_softmax(numpy.lib.stride_tricks.as_strided(x, (10,)))
"""
    assert python("-c", script).returncode == -signal.SIGSEGV


def test_results_lie_beside_guards_too():
    x = np.ones((3, 5), np.float32)
    with Arena(random.Random(0)).guarding_results():
        y, keep = keepbit.dropout(x, return_mask=True)
        results = y, keep.bits, keepbit.attention(x, x, x), *keepbit.attention_backward(x, x, x, x)
    for result in results:
        assert any(bound % mmap.PAGESIZE == 0 for bound in np.lib.array_utils.byte_bounds(result))
