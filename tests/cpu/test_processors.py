"""Dropout gives the reference's bits on other processors. `make stress` checks every operator there."""

import pytest

import keepbit
from keepbit._cpu.simd import target
from tests import cases, reference
from tests.stress.children import run_in_child


def check_dropout(vector_bits):
    keepbit.set_num_threads(1)
    checked = 0
    for arguments in (case.arguments() for case in cases.DROPOUT):
        if arguments["x"].dtype == "float32":
            cases.assert_same_bits(keepbit.dropout(**arguments), reference.dropout(**arguments))
            checked += 1
    assert checked > 50 and vector_bits == target.VECTOR_BITS


@pytest.mark.parametrize(
    ("name", "value", "vector_bits"),
    [
        ("NUMBA_CPU_NAME", "generic", 128),
        pytest.param("_KEEPBIT_VECTOR_BITS", "128", 128, marks=pytest.mark.stress),
        ("_KEEPBIT_VECTOR_BITS", "512", 512),
    ],
)
def test_dropout(name, value, vector_bits):
    run_in_child(check_dropout, vector_bits, **{name: value})
