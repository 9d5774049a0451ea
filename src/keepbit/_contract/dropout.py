"""Which mask a call drops with: its box of the stream, and the numbers that `p` stands for."""

from typing import Any, NamedTuple

from keepbit._contract.arrays import Shape
from keepbit._contract.bitmask import packed_size
from keepbit._contract.kernel import Result
from keepbit._contract.scalars import as_tuple, check_axis
from keepbit._contract.shard import check_shard

# Of the mask stream: Philox4x32-10's constants, and the counter's last word.
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
PHILOX_ROUNDS = 10
PLANES_PER_CALL = 4
STREAM_TAG = int.from_bytes(b"keep", "big")
# A row's random number is its stream number's leading bits, as a sum of two float32s: JAX may lack float64.
PART_BITS = 24


class MaskBox(NamedTuple):
    """A mask of `shape`, which is the box at `start` of the stream laid out as `whole`."""

    shape: Shape
    whole: Shape
    start: tuple[Any, ...]

    def first_index(self) -> Any:
        """The stream index of the box's first element."""
        index = 0
        for size, position in zip(self.whole, self.start, strict=True):
            index = index * size + position
        return index

    def batched(self) -> "MaskBox":
        """With a new first axis, which is shared."""
        return MaskBox((1, *self.shape), (1, *self.whole), (0, *self.start))

    def resized(self, shape: Shape) -> "MaskBox":
        """The box for data of `shape`, but at the whole's start."""
        sizes = tuple(1 if full == 1 else size for size, full in zip(shape, self.whole, strict=True))
        return MaskBox(sizes, self.whole, (0,) * len(shape))


class DropoutOptions(NamedTuple):
    """A mask to draw."""

    box: MaskBox
    p: float  # 0 in eval
    with_bits: bool = False  # the mask is a result too
    seed_is_given: bool = False  # so no other mask will do


class MaskOptions(NamedTuple):
    """A mask that is given, as bits."""

    mask_shape: Shape
    p: float


def check_shared_axes(shared_axes: Any, rank: int) -> tuple[int, ...]:
    axes = tuple(check_axis("an axis in shared_axes", axis, rank) for axis in as_tuple(shared_axes))
    if len(set(axes)) != len(axes):
        raise ValueError(f"shared_axes is {shared_axes!r}, which repeats an axis; name each axis once")
    return axes


def check_mask_box(shape: Shape, shared_axes: Any, shard: Any) -> MaskBox:
    """Check `shared_axes` and `shard` for data of `shape`."""
    origin = (0,) * len(shape)
    if shard is None and type(shared_axes) is tuple and not shared_axes:  # the defaults need no check
        return MaskBox(shape, shape, origin)
    axes = check_shared_axes(shared_axes, len(shape))

    def on_shared(values: tuple[Any, ...], fill: int) -> tuple[Any, ...]:
        return tuple(fill if axis in axes else value for axis, value in enumerate(values))

    if shard is None:
        return MaskBox(on_shared(shape, 1), on_shared(shape, 1), origin)
    check_shard(shard, shape, axes)
    return MaskBox(on_shared(shape, 1), on_shared(shard.shape, 1), on_shared(shard.start, 0))


def threshold(p: float) -> int:
    """`floor(p * 2**64)`, exactly. At `p=1` it does not fit 64 bits, and nothing is kept."""
    return int(p * 2.0**64)


def deciding_digits(p: float) -> str:
    """The threshold in binary, highest first. Planes below its lowest 1 cannot change `u >= threshold`."""
    return f"{threshold(p):064b}".rstrip("0")


def split_into_runs(shape: Shape, whole: Shape) -> int:
    """The first axis of the tail along which the box is one run of the stream."""
    axis = max(len(shape) - 1, 0)
    while axis > 0 and shape[axis] == whole[axis]:
        axis -= 1
    return axis


def keep_scale(p: float) -> float:
    """What a kept element is multiplied by, before rounding to the compute type.

    At `p=1` it is 0, and every element gives 0, even one that a given mask keeps.
    """
    return 1.0 / (1.0 - p) if p < 1.0 else 0.0


def describe_bits(options: DropoutOptions) -> Result:
    return Result((packed_size(options.box.shape),), "uint8")
