"""The same bits at any thread count, from many callers at once, and after a fork."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keepbit
from keepbit import Shard
from tests import cases
from tests.cases import Array, Case, assert_same_bits
from tests.cases.attention import DROP, attention_case
from tests.cases.case import mask

# Each is large enough to be cut into several chunks.
DROPOUT = [
    Case(x=Array((1_100_003,))),
    Case(x=Array((701, 811), "bfloat16", "transposed")),
    Case(x=Array((7, 45, 43, 41), layout="channels_last")),
    Case(x=Array((90_001, 7), layout="padded")),
    Case(x=Array((301, 5, 403)), shared_axes=1),
    Case(x=Array((2001, 301)), shard=Shard((2**30, 1001), (2**29, 333))),
]
SOFTMAX = [
    Case(x=Array((9, 300, 300)), where=mask((9, 1, 300)), causal=True),
    Case(x=Array((90_001, 6)), where=mask((90_001, 6))),
    Case(x=Array((1, 700_001))),
    Case(x=Array((700, 801)), axis=0),
    Case(x=Array((200_001, 3), "float64"), axis=0),
]
ATTENTION = [
    attention_case(300, 300, heads=(1, 1), causal=True, **DROP),
    attention_case(1, 9000, heads=(1, 1), **DROP),
    attention_case(100, 140, heads=(2, 4), groups=(1, 2), bias=Array((100, 140)), **DROP),
]


def assert_same_at_any_thread_count(set_threads, call):
    set_threads(1)
    expected = [array.tobytes() for array in call()]
    for count in (2, 3, 7):
        set_threads(count)
        assert [array.tobytes() for array in call()] == expected, f"{count} threads"


@pytest.mark.parametrize("case", DROPOUT, ids=str)
def test_dropout_at_any_thread_count(front, set_threads, case):
    arguments = case.arguments()

    def call():
        y, keep, backward = front.dropout(**arguments, p=0.1, seed=3)
        return y, front.array(keep.bits), backward(y)

    assert_same_at_any_thread_count(set_threads, call)


@pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
@pytest.mark.parametrize("case", SOFTMAX, ids=str)
def test_softmax_at_any_thread_count(front, set_threads, case, log):
    arguments = case.arguments()

    def call():
        y, backward = front.softmax(log, **arguments)
        return y, backward(arguments["x"])[0]

    assert_same_at_any_thread_count(set_threads, call)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("case", ATTENTION, ids=str)
def test_attention_is_right_and_repeatable_at_any_thread_count(front, set_threads, case, count):
    set_threads(count)
    arguments = case.arguments()
    out, backward = front.attention(**arguments)
    dy = cases.output_gradient(out)
    gradients = backward(dy)
    cases.check_attention(out, arguments)
    cases.check_attention_backward(gradients, dy, arguments)
    for _ in range(3):
        again = front.attention(**arguments)[0], *backward(dy)
        for actual, expected in zip(again, (out, *gradients), strict=True):
            assert_same_bits(actual, expected)


def every_operator(front):
    """A function from a seed to the bytes of each operator's result."""
    x = front.own(np.random.default_rng(0).standard_normal((8, 1024, 64), np.float32))
    q = x[:, :100]

    def run(seed):
        results = (
            front.module.dropout(x, 0.1, seed=seed),
            front.module.masked_softmax(x, temperature=1 + seed),
            front.module.attention(q, q, q, dropout_p=0.1, seed=seed),
        )
        return [front.array(result).tobytes() for result in results]

    return run


def test_many_callers_at_once(front, set_threads):
    set_threads(2)
    run = every_operator(front)
    expected = [run(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert all(result == expected[i % 6] for i, result in enumerate(pool.map(run, [*range(6)] * 4)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_computes_after_its_parent_used_threads(front, set_threads):
    set_threads(2)
    run = every_operator(front)
    expected = run(1)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(run(1) != expected))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
    assert run(1) == expected


def test_the_thread_count_reads_back(set_threads):
    set_threads(3)
    assert keepbit.get_num_threads() == 3


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_fresh_process_uses_the_cores_open_to_it_and_loads_no_framework():
    script = """
import os, sys
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import numpy, keepbit
assert keepbit.get_num_threads() == 1
assert "numba" not in sys.modules
keepbit.dropout(numpy.ones(5, "float32"))
assert not {"torch", "jax", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
