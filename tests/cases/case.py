"""A case: a recipe for one call's arguments, which are made only when its test runs."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from keepbit import BitMask, Shard
from tests.reference import finfo


def _stored_in_order(array, order):
    return array.transpose(order).copy().transpose(np.argsort(order).tolist())


def _inside(array, shape, index):
    view = np.ones(shape, array.dtype)[index]
    view[...] = array
    return view


LAYOUTS = {
    "contiguous": lambda a: a.copy(),
    "transposed": lambda a: a.T.copy().T,
    "channels_last": lambda a: _stored_in_order(a, [0, *range(2, a.ndim), 1] if a.ndim > 1 else [0]),
    "heads_inside": lambda a: a.swapaxes(-2, -3).copy().swapaxes(-2, -3) if a.ndim > 2 else a,
    "columns": lambda a: a.mT.copy().mT if a.ndim > 1 else a,
    "strided": lambda a: _inside(a, (*a.shape[:-1], 3 * a.shape[-1]), np.s_[..., 1::3]),
    "padded": lambda a: _inside(a, tuple(size + 3 for size in a.shape), (np.s_[1:-2],) * a.ndim),
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    # These two change the values: each repeats its first slice, with a stride of 0.
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
    "broadcast_last": lambda a: np.broadcast_to(a[..., :1], a.shape),
}


def lay_out(array, layout):
    if isinstance(array, tuple):
        return tuple(lay_out(each, layout) for each in array)
    return LAYOUTS[layout](array) if array.ndim else array


def _sprinkle(rng, values, specials, share):
    return np.where(rng.random(values.shape) < share, rng.choice(specials, values.shape), values)


def _edge_values(rng, shape, dtype):
    largest = float(finfo(dtype).max)
    return _sprinkle(rng, rng.standard_normal(shape), [np.nan, np.inf, -np.inf, 0.0, -0.0, largest], 0.3)


def _integer_flags(rng, shape, dtype):
    # One bit each, so a kernel that reads only some bytes of an integer misses it.
    one_bit = np.ones(shape, dtype) << rng.integers(0, 8 * dtype.itemsize, shape).astype(dtype)
    return one_bit * (rng.random(shape) < 0.8)


def _blocks(rng, shape, dtype):
    """Packed sequences: each query sees the keys of its own block."""
    queries, keys = (np.arange(size) * 3 // size for size in shape[-2:])
    return np.broadcast_to(queries[:, None] == keys, shape)


def _documents(shape):
    """For each token along the last axis, the start and the end of its document. They grow as squares do."""
    number = np.sqrt(np.arange(shape[-1]) // 5).astype(int)
    return [np.broadcast_to(5 * each**2, shape) for each in (number, number + 1)]


FILLS = {
    "normal": lambda rng, shape, dtype: rng.standard_normal(shape),
    "wide": lambda rng, shape, dtype: 30 * rng.standard_normal(shape),
    "huge": lambda rng, shape, dtype: 1e4 * rng.standard_normal(shape),
    "tiny": lambda rng, shape, dtype: 1e-4 * rng.standard_normal(shape),
    "edges": _edge_values,
    "minus_inf": lambda rng, shape, dtype: _sprinkle(rng, rng.standard_normal(shape), [-np.inf], 0.3),
    "rare_nan": lambda rng, shape, dtype: _sprinkle(rng, rng.standard_normal(shape), [np.nan, np.inf], 0.02),
    "most": lambda rng, shape, dtype: rng.random(shape) < 0.8,
    "few": lambda rng, shape, dtype: rng.random(shape) < 0.05,
    "none": lambda rng, shape, dtype: np.zeros(shape),
    "flags": _integer_flags,
    "blocks": _blocks,
    "document_starts": lambda rng, shape, dtype: _documents(shape)[0],
    "document_ends": lambda rng, shape, dtype: _documents(shape)[1],
}


@dataclass(frozen=True)
class Array:
    """A recipe for an array. `fill` is a key of `FILLS`, or a range to draw integers from.

    The type "bit" gives a `BitMask`.
    """

    shape: tuple
    dtype: str = "float32"
    layout: str = "contiguous"
    fill: str | range = "normal"

    def make(self, rng):
        if self.dtype == "bit":
            return BitMask.from_bool(replace(self, dtype="bool").make(rng))
        dtype = np.dtype(self.dtype)
        if isinstance(self.fill, range):
            values = rng.integers(self.fill.start, self.fill.stop, self.shape)
        else:
            values = FILLS[self.fill](rng, self.shape, dtype)
        return lay_out(np.asarray(values).astype(dtype, order="C"), self.layout)

    def __str__(self):
        notes = [note for note in (self.layout, self.fill) if note not in ("contiguous", "normal")]
        return ":".join(map(str, ["x".join(map(str, self.shape)) or "0d", self.dtype, *notes]))


def mask(shape, fill="most", layout="contiguous"):
    return Array(shape, "bool", layout, fill)


class Case:
    """`recipe` holds the call's keywords; `quick` marks a case small enough for a slow back end."""

    def __init__(self, *, quick=False, **recipe):
        self.quick, self.recipe = quick, recipe

    def __str__(self):
        def show(value):
            return f"{value.shape}@{value.start}" if isinstance(value, Shard) else str(value)

        return "-".join(f"{name}={show(value)}" for name, value in self.recipe.items()).replace(" ", "")

    __repr__ = __str__  # what a failing property test prints

    def arguments(self):
        """Fresh arguments, the same at every call."""
        rng = np.random.default_rng(zlib.crc32(str(self).encode()))
        made = {name: v.make(rng) if isinstance(v, Array) else v for name, v in self.recipe.items()}
        return self.poison(made, rng)

    def poison(self, arguments, rng):
        """Fill the places that the operator must ignore with NaN and infinities."""
        return arguments


def poisoned(array, ignored, rng, layout):
    if layout.startswith("broadcast"):
        return array
    poison = rng.choice([np.nan, np.inf, -np.inf], array.shape).astype(array.dtype)
    return lay_out(np.where(ignored, poison, array), layout)


def quick(cases):
    return [case for case in cases if case.quick]


def output_gradient(y, ignored=None):
    """A seeded `dy` for `y`, with NaN or infinity where `ignored` is true. Or a pair of them."""
    if isinstance(y, tuple):
        return tuple(map(output_gradient, y))
    rng = np.random.default_rng(y.size)
    dy = Array(y.shape, y.dtype.name).make(rng)
    return dy if ignored is None else poisoned(dy, ignored, rng, "contiguous")
