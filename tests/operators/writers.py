"""The NumPy operators that take `out=`, for tests of where they read and write."""

import numpy as np

import keepbit
from tests import cases, reference
from tests.cases import Array, assert_same_bits


def keep_for(x):
    return keepbit.keep_mask(x.shape, 0.3, seed=5)


# Each is a function of two float arrays of one shape.
OPERATORS = {
    "dropout": lambda x, other, **options: keepbit.dropout(x, 0.3, seed=5, **options),
    "dropout at p=0": lambda x, other, **options: keepbit.dropout(x, 0.0, **options),
    "dropout at p=1": lambda x, other, **options: keepbit.dropout(x, 1.0, **options),
    "dropout_add": lambda x, other, **options: keepbit.dropout_add(x, other, 0.3, seed=5, **options),
    "dropout_add with bias": lambda x, other, **options: keepbit.dropout_add(
        x, x, 0.3, bias=other, seed=5, **options
    ),
    "apply_mask": lambda x, other, **options: keepbit.apply_mask(x, keep_for(x), 0.3, **options),
    "apply_mask of None": lambda x, other, **options: keepbit.apply_mask(x, None, 0.3, **options),
    "softmax": lambda x, other, **options: keepbit.masked_softmax(x, keep_for(x).to_bool(), **options),
    "log softmax": lambda x, other, **options: keepbit.masked_log_softmax(x, bias=other, **options),
    "softmax down": lambda x, other, **options: keepbit.masked_softmax(x, bias=other, axis=0, **options),
    "softmax backward": keepbit.masked_softmax_backward,
    "log softmax backward": keepbit.masked_log_softmax_backward,
    "softmax backward down": lambda x, other, **options: keepbit.masked_softmax_backward(
        x, other, axis=0, **options
    ),
}


def operands(rng, shape, dtype="float32"):
    return Array(shape, dtype).make(rng), rng.uniform(0.01, 0.1, shape).astype(dtype)


def assert_same_result(name, actual, expected):
    """Softmax may sum in another order when its arrays lie another way."""
    if "softmax" in name:
        wide = expected.astype(np.float64)
        cases.assert_within(
            actual, wide, 4 * float(reference.finfo(actual.dtype.name).eps) * np.abs(wide).max()
        )
    else:
        assert_same_bits(actual, expected)
