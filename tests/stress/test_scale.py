"""Huge arrays, requests too large for memory, and memory over many calls."""

import math
import os
import resource
import time

import numpy as np
import pytest

import keepbit
from tests import cases, reference
from tests.cases import assert_same_bits
from tests.stress.children import forget_peak, memory, run_in_child

MB = 10**6


def past_2_to_the_31_elements():
    rows, keys = 2**21 + 3, 1024
    y = np.ones((rows, keys), np.float16)
    _, keep = keepbit.dropout(y, 0.5, seed=5, out=y, return_mask=True)
    last = {"p": 0.5, "seed": 5, "shard": keepbit.Shard(y.shape, (rows - 6, 0))}
    expected = reference.dropout(np.ones((6, keys), np.float16), **last)
    assert_same_bits(y[-6:], expected)
    assert_same_bits(keep.bits[-6 * keys // 8 :], reference.pack(expected != 0))
    keepbit.dropout_backward(y, keep, 0.5, out=y)
    assert_same_bits(y[-6:], expected * 2)

    lengths = np.zeros(rows, np.int16)
    lengths[-6:] = 1000
    keepbit.masked_softmax(y, lengths=lengths, out=y)
    cases.check_softmax(y[-6:], {"x": expected * 2, "lengths": lengths[-6:]})
    assert not y[:6].any()
    beside = memory("VmHWM") - y.nbytes  # Python, the libraries and the mask included
    print(f"{beside / MB:.0f} MB beside the array")
    assert beside < 700 * MB


@pytest.mark.stress
@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 8 * 2**30, reason="needs 8 GB of memory"
)
def test_past_2_to_the_31_elements():
    print(run_in_child(past_2_to_the_31_elements))


def attend(x):
    return keepbit.attention_backward(x, x, x, x, dropout_p=0.1, seed=1)


# The operator, a shape, ten times that shape, and how many times the work that is.
GROWTH = {
    "dropout": (lambda x: keepbit.dropout(x, 0.1, seed=1, return_mask=True), (2**24,), (10 * 2**24,), 10),
    "softmax": (lambda x: keepbit.masked_softmax(x, causal=True), (64, 512, 512), (640, 512, 512), 10),
    "attention": (attend, (2, 1024, 64), (2, 10240, 64), 100),
}


def cost(operator, shape):
    """The least processor time, which other work hardly changes, and the most memory."""
    x, seconds = np.ones(shape, np.float32), math.inf
    forget_peak()
    before = memory("VmRSS")
    for _ in range(3):
        start = time.process_time()
        operator(x)
        seconds = min(seconds, time.process_time() - start)
    return seconds, memory("VmHWM") - before


def ten_times_the_size(name):
    operator, small, large, work = GROWTH[name]
    keepbit.set_num_threads(1)
    operator(np.ones((2, 2), np.float32))
    (seconds, peak), (more_seconds, higher_peak) = cost(operator, small), cost(operator, large)
    print(f"{name}: {more_seconds / seconds:.1f} times the time, {higher_peak / peak:.1f} times the memory")
    assert more_seconds < 2 * work * seconds  # the larger arrays fit no cache
    assert higher_peak < 10 * peak + 16 * MB


@pytest.mark.stress
@pytest.mark.parametrize("name", GROWTH)
def test_ten_times_the_size(name):
    print(run_in_child(ten_times_the_size, name))


def cap_resources():
    resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + 500 * MB,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)  # quickly, or not at all


def huge_requests():
    def use_every_operator(x, q):
        keep = keepbit.BitMask.from_bool([[True]])
        yield lambda: keepbit.dropout(x, 0.1, return_mask=True)
        yield lambda: keepbit.dropout_add(x, x, 0.1)
        yield lambda: keepbit.keep_mask(x.shape, 0.1, seed=1)
        yield lambda: keepbit.apply_mask(x, keep, 0.1)
        yield lambda: keepbit.masked_softmax(x, axis=0)
        yield lambda: keepbit.masked_softmax_backward(x, x)
        yield lambda: keepbit.attention(q, q, q)
        yield lambda: keepbit.attention_backward(q, q, q, q)

    def ones(*shape):
        return np.broadcast_to(np.float32(1), shape)

    small = list(use_every_operator(ones(3, 3), ones(3, 3)))
    for call in small:
        call()
    cap_resources()
    for size in (2**17, 2**30):
        for call in use_every_operator(ones(size, size), ones(size, 2**14)):
            with pytest.raises(MemoryError, match="allocate"):
                call()
    keepbit.set_num_threads(4)  # at the second depth, their scratch adds up to just over 2**64 bytes
    for depth in (2**40, 16470307208669248, 2**58):
        with pytest.raises(MemoryError, match=r"allocate \d+ bytes"):
            keepbit.attention(ones(4, 1, depth), ones(4, 1, depth), ones(4, 1, 1))
    for call in small:
        call()


def huge_requests_to_pytorch():
    import torch

    import keepbit.torch as kt

    def use_every_operator(size):
        x, q = torch.ones(()).expand(size, size), torch.ones(()).expand(size, min(size, 2**14))
        yield lambda: kt.dropout(x)
        yield lambda: kt.dropout_linear(x, x, p=0.1)
        yield lambda: kt.keep_mask(x.shape, 0.1, seed=1)
        yield lambda: kt.masked_softmax(x)
        yield lambda: kt.attention(q, q, q)

    for call in use_every_operator(3):
        call()
    cap_resources()
    for call in (*use_every_operator(2**17), *use_every_operator(2**30)):
        with pytest.raises((MemoryError, RuntimeError), match="allocate"):  # the second is PyTorch's own
            call()


@pytest.mark.parametrize("requests", [huge_requests, huge_requests_to_pytorch])
def test_a_request_too_large_for_memory_is_refused_quickly(requests):
    run_in_child(requests)


def attend_with_a_bit_for_each_score(length):
    """The cap is on addresses: `tracemalloc` misses the runner's `malloc`, and VmHWM its untouched pages."""

    def attend_in_a_window(length):
        q, k = np.ones((2, length, 8), np.float32), np.ones((1, length, 8), np.float32)
        masks = {"where": np.ones(length, bool), "bias": np.zeros(length, np.float32), "window": (64, 64)}
        keepbit.attention_backward(q, q, k, k, **masks, dropout_p=0.3, seed=1, return_dbias=True)

    keepbit.set_num_threads(2)
    attend_in_a_window(1024)  # compiles, and starts the second thread
    resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + length * length // 8,) * 2)
    attend_in_a_window(length)


def test_the_scores_are_never_held():
    run_in_child(attend_with_a_bit_for_each_score, 2**15)


def ever_changing_shapes(count):
    data = np.ones(2**17, np.float32)
    operators = [
        lambda x: keepbit.dropout(x, 0.1, seed=1, return_mask=True),
        lambda x: keepbit.masked_softmax_backward(x, keepbit.masked_softmax(x)),
        attend,
    ]

    def calls(numbers):
        for number in numbers:
            shape = tuple(int(size) + 1 for size in np.unravel_index(number * 7919 % 2**17, (32, 16, 16, 16)))
            operators[number % 3](data[: math.prod(shape)].reshape(shape))

    settled = 6000  # enough to fill every cache of plans
    calls(range(settled))
    before = memory("VmRSS")
    calls(range(settled, settled + count))
    grown = memory("VmRSS") - before
    print(f"{grown / MB:.1f} MB more after {count} shapes")
    assert grown < 4 * MB


@pytest.mark.stress
def test_ever_changing_shapes_leave_memory_flat():
    print(run_in_child(ever_changing_shapes, 100_000))
