"""Which mask a call means: its seed, and where its box lies in the stream.

64-bit mode may be off, so a 64-bit number travels as two uint32 words, `(high, low)`, on a last axis.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keepbit._contract.dropout import DropoutOptions, MaskBox
from keepbit._contract.scalars import check_integer, check_seed
from keepbit._contract.shard import Shard, check_shard_has_seed
from keepbit.jax import _stream
from keepbit.jax import _wide as wide
from keepbit.jax._namespace import Operands
from keepbit.jax._wide import Wide

Seed = int | jax.Array | np.ndarray | np.integer

SEED_SOURCES = "one key, such as jax.random.key(0), or an int"


def to_words(number: Any) -> Any:
    """An int or a traced integer, modulo 2**64."""
    if isinstance(number, int):
        return np.array(wide.constant(number))
    number = number.astype(jnp.int32) if number.dtype.itemsize < 4 else number
    # In two shifts, so that a 32-bit number gives its sign as the high word.
    return jnp.stack([(number >> 16 >> 16).astype(jnp.uint32), number.astype(jnp.uint32)])


def from_words(words: jax.Array) -> jax.Array:
    """The number in JAX's default integer type."""
    return words[..., 0].astype(int) << 16 << 16 | words[..., 1].astype(int)


def _wide(words: Any) -> Wide:
    words = jnp.asarray(words)
    return Wide(words[..., 0], words[..., 1])


def _advance(index: Any, steps: Iterable[tuple[Any, int]]) -> jax.Array:
    """Add `count * stride` to an index, for each traced count and static stride."""
    total = _wide(index)
    for count, stride in steps:
        total = wide.add(total, wide.multiply(_wide(to_words(count)), wide.constant(stride)))
    return jnp.stack(total, axis=-1)


def _key_words(name: str, key: jax.Array | np.ndarray) -> jax.Array:
    if key.dtype == jnp.uint32 and key.shape == (2,):
        return jnp.asarray(key)
    if key.dtype == jnp.uint32 and key.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape:
        key = jax.random.wrap_key_data(jnp.asarray(key))
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if key.shape != () or not is_typed:
        raise (ValueError if is_typed or key.dtype == jnp.uint32 else TypeError)(
            f"{name} has type {key.dtype} and shape {key.shape}; it must be {SEED_SOURCES} "
            "(use jax.vmap to give each example a key of its own)"
        )
    words = jax.random.key_data(key)
    return words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def seed_words(name: str, seed: Any, p: float, shard: Shard | None = None) -> Any:
    """Check the seed. At `p=0` and `p=1` the mask does not depend on it, so None will do.

    But a `shard` needs one whenever anything is dropped, as on every front end.
    """
    if seed is None:
        if 0.0 < p < 1.0:
            raise ValueError(
                f"{name} is None, but dropout at a rate of {p} needs a mask, and JAX has no global "
                f"random state; pass {SEED_SOURCES}"
            )
        if p > 0.0:
            check_shard_has_seed(shard, seed)
        return to_words(0)
    if not isinstance(seed, (jax.Array, np.ndarray)):
        return to_words(check_seed(check_integer(name, seed, SEED_SOURCES)))
    if seed.ndim == 0 and jnp.issubdtype(seed.dtype, jnp.integer):
        return to_words(seed if isinstance(seed, jax.Array) else int(seed))
    return _key_words(name, seed)


def stream_operands(box: MaskBox, seed: Any) -> Operands:
    """The seed's words and, unless it is 0, the index of the box's first element."""
    traced = [
        (position, math.prod(box.whole[axis + 1 :]))
        for axis, position in enumerate(box.start)
        if not isinstance(position, int)
    ]
    known = box._replace(start=tuple(at if isinstance(at, int) else 0 for at in box.start)).first_index()
    if traced:
        return {"seed": seed, "first_index": _advance(to_words(known), traced)}
    return {"seed": seed, "first_index": to_words(known)} if known else {"seed": seed}


def moved(draw: DropoutOptions, operands: Operands, steps: Iterable[tuple[Any, int, int]]) -> Operands:
    """For a part that lies `count * size` further along each `axis`. A shared axis stays on the same mask."""
    whole = draw.box.whole
    strides = [(count, size * math.prod(whole[axis:][1:])) for count, size, axis in steps if whole[axis] > 1]
    if draw.p == 0.0 or not strides:
        return operands
    first_index = operands.get("first_index", jnp.zeros_like(operands["seed"]))
    return operands | {"first_index": _advance(first_index, strides)}


def keep_mask(draw: DropoutOptions, operands: Operands) -> jax.Array | None:
    """The bool mask by the formula, with the data's rank. None if nothing is dropped."""
    if draw.p == 0.0:
        return None
    seed, mapped = operands["seed"], operands["seed"].ndim - 1
    shape, whole = draw.box.shape[mapped:], draw.box.whole[mapped:]

    def function(seed: jax.Array, first_index: jax.Array) -> jax.Array:
        return _stream.keep_mask(shape, whole, _wide(first_index), draw.p, _wide(seed))

    for _ in range(mapped):
        function = jax.vmap(function)
    return function(*jnp.broadcast_arrays(seed, operands.get("first_index", jnp.zeros_like(seed))))
