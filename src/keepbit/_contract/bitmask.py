"""The packed mask, on any front end's array type."""

import functools
import math
import numbers
import operator
import sys
from typing import Any

import numpy as np

from keepbit._contract.arrays import Shape, is_masked_array, type_name
from keepbit._contract.scalars import check_integer, check_shape, is_fixed


def packed_size(shape: Shape) -> int:
    return (math.prod(shape) + 7) // 8


def _dtype_name(name: str, array: Any) -> str:
    if is_masked_array(array) or not hasattr(array, "dtype"):
        raise TypeError(f"{name} is a {type(array).__name__}; it must be a plain NumPy, PyTorch or JAX array")
    return type_name(array)


def check_bits(bits: Any, shape: Shape) -> None:
    if (dtype := _dtype_name("bits", bits)) != "uint8":
        raise TypeError(f"bits has type {dtype}; it must be uint8 (BitMask.from_bool packs a bool array)")
    if tuple(bits.shape) != (packed_size(shape),):
        raise ValueError(
            f"bits has shape {tuple(bits.shape)}; a mask of shape {tuple(shape)} needs "
            f"({packed_size(shape)},), one byte for each 8 elements"
        )


class BitMask:
    """A mask at one bit an element: dropout's, or a `where`.

    `bits` is uint8, row-major, lowest bit first, with 1 for a kept element and spare bits 0:
    `numpy.packbits(keep, bitorder="little")`.

    NumPy's and JAX's functions accept it as an array of bools. Unlike with arrays, `==` between two masks
    gives a single bool, and `bool(mask)` is always true.
    """

    __module__ = "keepbit"  # pickles name the public path
    __slots__ = ("_bits", "_box", "_shape")

    def __init__(self, bits: Any, shape: Any) -> None:
        self._shape = check_shape("shape", shape)
        check_bits(bits, self._shape)
        self._bits = bits
        self._box: Any = None  # for a `DTensor`'s piece, the whole's shape and its start

    @property
    def bits(self) -> Any:
        """The packed bytes, in the array type of the front end that made them."""
        return self._bits

    @property
    def shape(self) -> Shape:
        """The shape of the mask before packing."""
        return self._shape

    @property
    def nbytes(self) -> int:
        """The size of `bits`."""
        return packed_size(self._shape)

    @property
    def _tree_context(self) -> tuple[Any, ...]:
        """All but the bits. Saved programs hold the bare shape."""
        return self._shape if self._box is None else (self._shape, self._box)

    def to_bool(self) -> Any:
        """Unpack to a bool array of `bits`' own array type; true means kept."""
        bits, count = self._bits, math.prod(self._shape)
        if hasattr(bits, "__array_namespace__"):
            flat = bits.__array_namespace__().unpackbits(bits, bitorder="little").view(bool)[:count]
        else:  # PyTorch has no unpackbits
            check_bits(bits, self._shape)  # a tensor can be resized
            flat = _resized((bits[:, None] & _place_values(bits)).flatten() != 0, count)
        return flat.reshape(self._shape)

    @classmethod
    def from_bool(cls, array: Any) -> "BitMask":
        """Pack a bool array; true means kept."""
        if isinstance(array, (list, tuple, bool, np.bool_)):
            array = np.asarray(array)
        if (dtype := _dtype_name("array", array)) != "bool":
            raise TypeError(f"array has type {dtype}; it must be bool, as `array != 0` is")
        if hasattr(array, "__array_namespace__"):
            bits = array.__array_namespace__().packbits(array, axis=None, bitorder="little")
        else:  # PyTorch has no packbits
            padded = _resized(array.flatten(), 8 * packed_size(array.shape)).byte()
            places = (padded.view(-1, 8) * _place_values(padded)).unbind(1)
            bits = functools.reduce(operator.or_, places)  # ONNX has no sum of bytes
        return cls(bits, array.shape)

    @classmethod
    def from_words(cls, words: Any, length: int) -> "BitMask":
        """Copy a token mask, as xgrammar and llguidance make them, to a mask of shape `(..., length)`.

        Args:
            words: int32 or uint32 of shape `(..., W)`, lowest bit first; 1 means visible.
            length: The logits in a row. Those past `32 * W` are hidden.
        """
        if (dtype := _dtype_name("words", words)) not in ("int32", "uint32"):
            raise TypeError(f"words has type {dtype}; it must be int32 or uint32")
        if words.ndim == 0:
            raise ValueError("words has no axes; it must be (..., W), with 32 elements in each word")
        if (length := check_integer("length", length, "an int")) < 0:
            raise ValueError(f"length is {length}; it must be 0 or more")
        rows, row_bytes = tuple(words.shape[:-1]), packed_size((length,))
        padded = cls(_bytes_of(words, row_bytes).reshape(-1), (*rows, 8 * row_bytes))
        return padded if length % 8 == 0 else cls.from_bool(padded.to_bool()[..., :length])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a BitMask cannot be unpacked without a copy; leave copy=False out")
        check_bits(self._bits, self._shape)
        bits = np.asarray(self._bits.cpu() if hasattr(self._bits, "cpu") else self._bits)
        return np.asarray(rebuild_bitmask(bits, self._shape).to_bool(), dtype)

    def __jax_array__(self) -> Any:
        # Otherwise `jnp.asarray` would take the type of the pytree's leaf, and give integers.
        return sys.modules["jax.numpy"].asarray(self.to_bool())

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, BitMask):
            return self is other or np.array_equal(self, other)
        if isinstance(other, (np.ndarray, list, tuple)):
            return np.asarray(self) == other
        if isinstance(other, numbers.Number) or hasattr(other, "dtype"):
            return other == self.to_bool()
        return NotImplemented

    def __ne__(self, other: Any) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else equal ^ True

    def __hash__(self) -> int:
        return hash(self._shape)  # the bits may be written to, traced, or on a device

    def __reduce__(self) -> tuple[Any, ...]:
        return BitMask, (self._bits, self._shape), self._box

    def __setstate__(self, box: Any) -> None:
        self._box = box

    def __repr__(self) -> str:
        return f"BitMask(shape={self._shape}, nbytes={self.nbytes})"


def rebuild_bitmask(bits: Any, shape: Shape, box: Any = None) -> BitMask:
    """For pytrees, whose leaves may be batches of bytes, or no arrays at all: nothing is checked."""
    mask = object.__new__(BitMask)
    mask._bits, mask._shape, mask._box = bits, shape, box
    return mask


def from_tree(bits: Any, context: tuple[Any, ...]) -> BitMask:
    has_box = len(context) == 2 and isinstance(context[0], tuple)
    return rebuild_bitmask(bits, *context) if has_box else rebuild_bitmask(bits, context)


def check_not_stretched(name: str, mask: BitMask, shape: Shape) -> None:
    """A rank's own mask may have size 1 along an axis that it does not share."""
    if mask._box is not None and any(
        own != size and whole != 1
        for own, whole, size in zip(mask.shape[::-1], mask._box[0][::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"{name} was drawn for a piece of shape {mask.shape}, but the data has {tuple(shape)}; pass "
            "the whole's mask from keep_mask"
        )


def _bytes_of(words: Any, count: int) -> Any:
    """The first `count` bytes of each row of words, and zeros past its end."""
    shape = (*words.shape[:-1], 4 * words.shape[-1])
    missing = (*shape[:-1], max(count - shape[-1], 0))
    if hasattr(words, "__array_namespace__"):
        xp = words.__array_namespace__()
        own = xp.stack([(words >> shift).astype("uint8") for shift in (0, 8, 16, 24)], axis=-1)
        return xp.concat([own.reshape(shape)[..., :count], xp.zeros(missing, "uint8")], axis=-1)
    torch = sys.modules["torch"]
    own = (words.view(torch.int32)[..., None] >> 8 * _positions(4, words).int()).byte()
    return torch.cat([own.reshape(shape)[..., :count], own.new_zeros(missing)], dim=-1)


def _positions(count: int, like: Any) -> Any:
    # Made on the tensor's device: a copy from the host would break the capture of a CUDA graph.
    return sys.modules["torch"].arange(count, device=like.device)


def _place_values(like: Any) -> Any:
    return (2 ** _positions(8, like)).byte()


def _resized(flat: Any, size: int) -> Any:
    """A flat bool tensor, cut or padded with false to `size`."""
    count = flat.shape[0]
    if not is_fixed(size):  # to slice would compare the two sizes, which export cannot prove
        positions = _positions(size, flat)
        return flat[positions.clamp(max=count - 1)] & (positions < count)
    return flat[:size] if size <= count else sys.modules["torch"].cat([flat, flat.new_zeros(size - count)])
