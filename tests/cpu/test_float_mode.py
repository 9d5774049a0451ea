"""The caller's flushing of subnormals shapes no machine code, and turns no result into NaN."""

import contextlib

import numpy as np
import pytest
import torch

import keepbit
from keepbit._cpu.compile_thread import run_undisturbed
from keepbit._cpu.simd.bridge import routine
from keepbit._cpu.simd.compiler import compile_object
from keepbit._cpu.simd.exp import positive_in
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.values import F32, F64


@contextlib.contextmanager
def flushing():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, flushing])
@pytest.mark.parametrize("scale", [1e-40, 1e-50])
def test_a_tiny_scale_leaves_minus_infinity_hidden(scale, mode):
    with mode():
        result = keepbit.masked_softmax(np.float32([1, 2, -np.inf]), scale=scale)
    assert result.tolist() == [0.5, 0.5, 0]


def test_machine_code_is_the_same_and_the_caller_keeps_its_mode():
    def machine_code():
        @routine
        def least(place):
            pointer(F64, place)[0] = positive_in(pointer(F64, place)[0], F64)
            pointer(F32, place)[2] = positive_in(pointer(F64, place)[2], F32)

        return compile_object(least, "least", [int])

    tiny = np.float32([1e-40])
    with flushing():
        flushed = run_undisturbed(machine_code)
        assert not (tiny * 2).view(np.int32).any()
    assert flushed == machine_code()
