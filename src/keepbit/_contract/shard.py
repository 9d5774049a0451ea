"""Where the array in hand lies in a larger whole."""

from dataclasses import dataclass
from typing import Any

from keepbit._contract.arrays import INTEGERS, Shape
from keepbit._contract.scalars import as_tuple, check_integer, check_shape


def _is_traced(position: Any) -> bool:
    return not isinstance(position, int) and hasattr(position, "aval")


def _check_position(position: Any) -> Any:
    try:
        return check_integer("a position in Shard.start", position)
    except TypeError:
        if _is_traced(position) and position.ndim == 0 and position.dtype.name in INTEGERS:
            return position  # A traced JAX integer has no value yet.
        raise


@dataclass(frozen=True, init=False)
class Shard:
    """Says that an array is the piece, or box, that begins at `start` in a whole array of `shape`.

    An operator given `shard=` returns exactly that box of the whole array's result.
    """

    __module__ = "keepbit"  # pickles name the public path

    shape: Shape
    start: tuple[Any, ...]

    def __init__(self, shape: Any, start: Any) -> None:
        whole = check_shape("Shard.shape", shape)
        corner = tuple(_check_position(position) for position in as_tuple(start))
        if len(corner) != len(whole):
            raise ValueError(f"Shard.start is {corner}; it needs one position for each axis of {whole}")
        object.__setattr__(self, "shape", whole)
        object.__setattr__(self, "start", corner)


def check_shard(shard: Any, shape: Shape, shared_axes: tuple[int, ...]) -> None:
    if not isinstance(shard, Shard):
        raise TypeError(f"shard is {shard!r}; it must be a keepbit.Shard(shape, start) or None")
    if len(shard.shape) != len(shape):
        raise ValueError(
            f"shard.shape is {shard.shape}; it must have {len(shape)} axes, like the box {tuple(shape)}"
        )
    for axis, (size, whole, position) in enumerate(zip(shape, shard.shape, shard.start, strict=True)):
        start = 0 if axis in shared_axes or _is_traced(position) else position
        if start < 0 or start + size > whole:
            raise ValueError(
                f"shard puts a box of shape {tuple(shape)} at {shard.start}, which leaves the whole "
                f"{shard.shape} on axis {axis}; the box must lie inside it"
            )


def check_shard_has_seed(shard: Any, seed: Any) -> None:
    """For calls that draw a mask."""
    if shard is not None and seed is None:
        raise ValueError("shard is given but seed is None; pass the same seed for every box of the whole")
