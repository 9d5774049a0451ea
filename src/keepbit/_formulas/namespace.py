"""The operations that formulas and derivatives are written in."""

from types import ModuleType
from typing import Any

import numpy as np

from keepbit._contract.arrays import Shape, compute_type, type_name
from keepbit._contract.bitmask import BitMask
from keepbit._contract.indices import check_in_range, check_offsets

Array = Any
Named = dict[str, Any]  # operands, results or gradients, without those that are absent


class Namespace:
    """`numpy`, `torch` or `jax.numpy`, and what they spell differently. The defaults are NumPy's."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def run(self, operator: Any, options: Any, /, **operands: Array) -> Named:
        """The results of another operator, with the front end's own rules for its derivatives."""
        return operator.formula(self, options, **operands)

    def cast(self, array: Array, dtype: Any) -> Array:
        """Convert to one of the module's own types, differentiably."""
        return array if array.dtype == dtype else array.astype(dtype)

    def compute_type(self, array: Array) -> Any:
        return getattr(self, compute_type(type_name(array)))

    def has_float64(self, array: Array) -> bool:
        """Whether its device is sure to have that type, whatever the program's settings."""
        return False

    def positions(self, count: int, like: Array) -> Array:
        """`0 .. count - 1` in a signed integer type, on the device of `like`."""
        return self.arange(count)

    def spread(self, array: Array, like: Array) -> Array:
        """Broadcast, to lie as `like` does."""
        return self.broadcast_to(array, like.shape)

    def unpack(self, bits: Array, shape: Shape) -> Array:
        return BitMask(bits, shape).to_bool()

    def segment_sum(self, rows: Array, index: Array, count: int) -> Array:
        """`count` sums of the rows, by an index that is in range. `segment_max` gives -inf for no rows."""
        sums = np.zeros((count, *rows.shape[1:]), rows.dtype)
        np.add.at(sums, index, rows)
        return sums

    def checked(self, name: str, index: Array, count: int | None, rule: Any = "in range") -> Array:
        """An index or "offsets", as int32 or int64. They are checked if the host can see their values."""
        stored = index[:1] if index.strides == (0,) else index
        if rule == "offsets":
            check_offsets(index, count or 0)
        elif index.size:
            check_in_range(name, int(stored.min()), int(stored.max()), count)
        is_wide = index.dtype in (np.int32, np.int64)
        return index if is_wide else np.broadcast_to(stored.astype(np.int64), index.shape)

    def count_of(self, index: Array) -> int | None:
        """A number above each of a checked index, if the host can see them."""
        return int(index.view(f"u{index.itemsize}").max(initial=0)) + 1

    # These four give the same values.

    def contiguous(self, array: Array) -> Array:
        return array

    def detach(self, array: Array) -> Array:
        return array

    def fence(self, array: Array) -> Array:
        """Rounded to their type: a compiler may not merge the steps before and after."""
        return array

    def unfused(self, addend: Array) -> Array:
        """A compiler may not fuse the product that made it with the sum that takes it."""
        return addend
