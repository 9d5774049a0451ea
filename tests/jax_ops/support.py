"""Inputs for the JAX tests, and ways to look inside a program."""

import re

import jax
import jax.numpy as jnp
import numpy as np

from keepbit import BitMask


def normal(*shape, seed=0, dtype=np.float32):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype))


def assert_close(actual, expected, tolerance=2e-5):
    """Trees of one form, with each error small beside the largest expected value of its leaf."""

    def compare(got, wanted):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        largest = np.max(np.abs(wanted), where=np.isfinite(wanted), initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest, equal_nan=False)

    jax.tree.map(compare, actual, expected)


def assert_equal(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


def split_case(arguments):
    """A case's arrays, which are traced, and its static options."""
    arrays = {name: value for name, value in arguments.items() if isinstance(value, (np.ndarray, BitMask))}
    return arrays, {name: value for name, value in arguments.items() if name not in arrays}


def wide_enough_for(arguments):
    """64-bit mode is on only for a case that needs it."""
    arrays = jax.tree.leaves(split_case(arguments)[0])
    return jax.enable_x64(any(array.itemsize == 8 for array in arrays))


def saved_for_backward(function, *arrays):
    """The types of the residuals."""
    return jax.tree.leaves(jax.eval_shape(lambda *arrays: jax.vjp(function, *arrays)[1], *arrays))


def collectives(executable):
    return set(re.findall(r"all-gather|all-reduce|all-to-all|collective-permute", executable.as_text()))
