"""The paths of the dropout kernel that only long arrays, or rare values, reach."""

import ml_dtypes
import numpy as np
import pytest

import keepbit
from keepbit._cpu.dropout.plan import plan_dropout
from keepbit._strides.axes import contiguous
from tests import reference
from tests.cases import assert_same_bits


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("p", [0.1, 1 / 3])  # a scale of 1.5 makes many ties
def test_every_half_float_rounds_to_even(dtype, p):
    x = np.tile(np.arange(2**16, dtype=np.uint16), 2)[1:].view(dtype)
    residual = np.random.default_rng(0).permutation(x)
    with np.errstate(all="ignore"):
        assert_same_bits(keepbit.dropout(x, p, seed=1), reference.dropout(x, p, seed=1))
        expected = reference.dropout_add(x, residual, p, bias=x[::-1], seed=1)
        assert_same_bits(keepbit.dropout_add(x, residual, p, bias=x[::-1], seed=1), expected)


@pytest.mark.parametrize("channels", [2, 3, 7, 8, 11, 15])
@pytest.mark.parametrize("shared_axes", [(), (0,), (1,)])
def test_few_channels_last_across_blocks(channels, shared_axes):
    x = np.random.default_rng(0).random((3, 71, 83, channels), np.float32).transpose(0, 3, 1, 2)
    options = {"p": 0.3, "seed": 1, "shared_axes": shared_axes}
    assert_same_bits(keepbit.dropout(x, **options), reference.dropout(x, **options))


def test_a_small_call_has_small_scratch():
    x = contiguous("float32", (512,))
    assert plan_dropout(x, x, None, None, x.shape, x.shape, True).schedule.own_bytes < 4000
