"""The mask stream, version 1, in uint32 operators. PyTorch has too few of those, so this is for JAX."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from keepbit._contract.arrays import Shape
from keepbit._contract.dropout import PART_BITS, PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, STREAM_TAG, threshold
from keepbit._formulas import wide
from keepbit._formulas.namespace import Array, Namespace
from keepbit._formulas.wide import Wide


class Repeat(Protocol):
    def __call__(
        self, count: int, step: Callable[[Array, Any], Any], state: Any, straight: bool = False
    ) -> Any:
        """`state = step(number, state)`, `count` times. `straight` says that unrolling it would pay."""


ROUNDS = 10
_MULTIPLIERS = tuple(map(np.uint32, PHILOX_MULTIPLIERS))
_KEY_STEPS = tuple(map(np.uint32, PHILOX_KEY_STEPS))
_STREAM_TAG = np.uint32(STREAM_TAG)
PLANES_PER_CALL = 4


def _philox(xp: Namespace, repeat: Repeat, counter: tuple[Array, ...], key: Wide) -> tuple[Array, ...]:
    """Philox4x32-10."""

    def one_round(number: Array, words: tuple[Array, ...]) -> tuple[Array, ...]:
        number = xp.asarray(number, np.uint32)
        first, second = wide.product(words[0], _MULTIPLIERS[0]), wide.product(words[2], _MULTIPLIERS[1])
        keys = key.low + number * _KEY_STEPS[0], key.high + number * _KEY_STEPS[1]
        return second.high ^ words[1] ^ keys[0], second.low, first.high ^ words[3] ^ keys[1], first.low

    # A loop's state keeps one type, so each word starts with the type that mixing them all gives.
    zeros = xp.zeros_like(counter[0] ^ counter[2] ^ key.low)
    return repeat(ROUNDS, one_round, tuple(word ^ zeros for word in counter), straight=True)


def _keep_words(xp: Namespace, repeat: Repeat, word: Wide, p: float, seed: Wide) -> Array:
    """The mask's 32 bits for each number in `word`."""
    # Planes below the threshold's lowest set bit cannot change `u >= threshold`.
    digits = f"{threshold(p):064b}".rstrip("0")
    calls = math.ceil(len(digits) / PLANES_PER_CALL)
    is_set = xp.asarray([digit == "1" for digit in digits.ljust(64, "0")]).reshape(-1, PLANES_PER_CALL)

    def compare(step: Array, keep: Array) -> Array:
        # From the lowest plane up, so that a higher plane overrules and no lane needs an "undecided" bit.
        call = xp.asarray(calls - 1 - step, np.uint32)
        planes = _philox(xp, repeat, (word.low, word.high, call, _STREAM_TAG), seed)
        for place in reversed(range(PLANES_PER_CALL)):
            keep = xp.where(is_set[call, place], planes[place] & keep, planes[place] | keep)
        return keep

    return repeat(calls, compare, ~xp.zeros_like(word.low ^ seed.low))


def uniform(xp: Namespace, repeat: Repeat, count: int, seed: Wide) -> Array:
    """The stream's first `count` numbers, as `(count, 2)` in the form that `SAMPLE` takes."""
    words = xp.arange((count + 31) // 32, dtype=np.uint32)[:, None]
    calls = xp.arange(2 * PART_BITS // PLANES_PER_CALL, dtype=np.uint32)
    planes = xp.stack(_philox(xp, repeat, (words, np.uint32(0), calls, _STREAM_TAG), seed), axis=-1)
    bits = planes.reshape(-1, 1, 2, PART_BITS) >> xp.arange(32, dtype=np.uint32)[:, None, None] & 1
    place_values = 0.5 ** np.arange(1, 2 * PART_BITS + 1, dtype=np.float32).reshape(2, PART_BITS)
    return xp.sum(bits.astype(np.float32) * place_values, axis=-1).reshape(-1, 2)[:count]


def split_into_runs(shape: Shape, whole: Shape) -> int:
    """The first axis of the tail along which the box is one run of the stream."""
    axis = max(len(shape) - 1, 0)
    while axis > 0 and shape[axis] == whole[axis]:
        axis -= 1
    return axis


def _run_starts(xp: Namespace, runs: Shape, whole: Shape, first_index: Wide) -> Wide:
    start = first_index
    for axis, size in enumerate(runs):
        position = xp.arange(size, dtype=np.uint32).reshape(size, *(1,) * (len(runs) - 1 - axis))
        stride = wide.constant(math.prod(whole[axis + 1 :]))
        start = wide.add(start, wide.multiply(Wide(xp.zeros_like(position), position), stride))
    return start


def keep_mask(
    xp: Namespace, repeat: Repeat, shape: Shape, whole: Shape, first_index: Wide, p: float, seed: Wide
) -> Array:
    """The bool box of `shape`, in a mask of shape `whole`, whose first element has `first_index`."""
    if p == 1.0 or 0 in shape:
        return xp.zeros(shape, bool)
    axis = split_into_runs(shape, whole)
    runs, length = shape[:axis], math.prod(shape[axis:])
    high, low = (half[..., None] for half in _run_starts(xp, runs, whole, first_index))
    words_a_run = (length + 31) // 32
    # A run may start inside a word, so it takes one word more, and is then shifted down.
    steps = xp.arange(words_a_run + 1, dtype=np.uint32)
    first_word = Wide(high >> 5, (high << 27) | (low >> 5))
    words = _keep_words(xp, repeat, wide.add(first_word, Wide(xp.zeros_like(steps), steps)), p, seed)
    shift = low & 31
    aligned = (words[..., :-1] >> shift) | (words[..., 1:] << 1 << (31 - shift))
    bits = (aligned[..., None] >> xp.arange(32, dtype=np.uint32)) & 1
    return (bits != 0).reshape(*runs, 32 * words_a_run)[..., :length].reshape(shape)
