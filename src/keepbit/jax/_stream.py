"""The mask stream, version 1, in uint32 operators."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from keepbit._contract import dropout as contract
from keepbit._contract.arrays import Shape
from keepbit._contract.dropout import PART_BITS, PHILOX_ROUNDS, PLANES_PER_CALL
from keepbit.jax import _wide as wide
from keepbit.jax._wide import Wide

_MULTIPLIERS = tuple(map(np.uint32, contract.PHILOX_MULTIPLIERS))
_KEY_STEPS = tuple(map(np.uint32, contract.PHILOX_KEY_STEPS))
_STREAM_TAG = np.uint32(contract.STREAM_TAG)


def _philox(counter: tuple[Any, ...], key: Wide) -> tuple[Array, ...]:
    """Philox4x32-10."""

    def one_round(number: Array, words: tuple[Array, ...]) -> tuple[Array, ...]:
        number = jnp.asarray(number, np.uint32)
        first, second = wide.product(words[0], _MULTIPLIERS[0]), wide.product(words[2], _MULTIPLIERS[1])
        keys = key.low + number * _KEY_STEPS[0], key.high + number * _KEY_STEPS[1]
        return second.high ^ words[1] ^ keys[0], second.low, first.high ^ words[3] ^ keys[1], first.low

    # A loop's state keeps one type, so each word starts with the type that mixing them all gives.
    zeros = jnp.zeros_like(counter[0] ^ counter[2] ^ key.low)
    start = tuple(word ^ zeros for word in counter)
    # An accelerator would launch a kernel for each round; the CPU compiles the loop several times faster.
    loop = functools.partial(jax.lax.fori_loop, 0, PHILOX_ROUNDS, one_round)
    return jax.lax.platform_dependent(start, cpu=loop, default=functools.partial(loop, unroll=True))


def _keep_words(word: Wide, p: float, seed: Wide) -> Array:
    """The mask's 32 bits for each number in `word`."""
    digits = contract.deciding_digits(p)
    calls = math.ceil(len(digits) / PLANES_PER_CALL)
    is_set = jnp.asarray([digit == "1" for digit in digits.ljust(64, "0")]).reshape(-1, PLANES_PER_CALL)

    def compare(step: Array, keep: Array) -> Array:
        # From the lowest plane up, so that a higher plane overrules and no lane needs an "undecided" bit.
        call = jnp.asarray(calls - 1 - step, np.uint32)
        planes = _philox((word.low, word.high, call, _STREAM_TAG), seed)
        for place in reversed(range(PLANES_PER_CALL)):
            keep = jnp.where(is_set[call, place], planes[place] & keep, planes[place] | keep)
        return keep

    return jax.lax.fori_loop(0, calls, compare, ~jnp.zeros_like(word.low ^ seed.low))


def uniform(count: int, seed: Wide) -> Array:
    """The stream's first `count` numbers, as `(count, 2)` in the form that `SAMPLE` takes."""
    words = jnp.arange((count + 31) // 32, dtype=np.uint32)[:, None]
    calls = jnp.arange(2 * PART_BITS // PLANES_PER_CALL, dtype=np.uint32)
    planes = jnp.stack(_philox((words, np.uint32(0), calls, _STREAM_TAG), seed), axis=-1)
    bits = planes.reshape(-1, 1, 2, PART_BITS) >> jnp.arange(32, dtype=np.uint32)[:, None, None] & 1
    place_values = 0.5 ** np.arange(1, 2 * PART_BITS + 1, dtype=np.float32).reshape(2, PART_BITS)
    return jnp.sum(bits.astype(np.float32) * place_values, axis=-1).reshape(-1, 2)[:count]


def _run_starts(runs: Shape, whole: Shape, first_index: Wide) -> Wide:
    start = first_index
    for axis, size in enumerate(runs):
        position = jnp.arange(size, dtype=np.uint32).reshape(size, *(1,) * (len(runs) - 1 - axis))
        stride = wide.constant(math.prod(whole[axis + 1 :]))
        start = wide.add(start, wide.multiply(Wide(jnp.zeros_like(position), position), stride))
    return start


def keep_mask(shape: Shape, whole: Shape, first_index: Wide, p: float, seed: Wide) -> Array:
    """The bool box of `shape`, in a mask of shape `whole`, whose first element has `first_index`."""
    if p == 1.0 or 0 in shape:
        return jnp.zeros(shape, bool)
    axis = contract.split_into_runs(shape, whole)
    runs, length = shape[:axis], math.prod(shape[axis:])
    high, low = (half[..., None] for half in _run_starts(runs, whole, first_index))
    words_a_run = (length + 31) // 32
    # A run may start inside a word, so it takes one word more, and is then shifted down.
    steps = jnp.arange(words_a_run + 1, dtype=np.uint32)
    first_word = Wide(high >> 5, (high << 27) | (low >> 5))
    words = _keep_words(wide.add(first_word, Wide(jnp.zeros_like(steps), steps)), p, seed)
    shift = low & 31
    aligned = (words[..., :-1] >> shift) | (words[..., 1:] << 1 << (31 - shift))
    bits = (aligned[..., None] >> jnp.arange(32, dtype=np.uint32)) & 1
    return (bits != 0).reshape(*runs, 32 * words_a_run)[..., :length].reshape(shape)
