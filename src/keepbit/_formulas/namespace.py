"""The operators that the formulas are written in."""

from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any

from keepbit._contract.arrays import compute_type, type_name

Array = Any


class Namespace(ABC):
    """`torch` or `jax.numpy`, and the few operators that the two spell differently."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    @abstractmethod
    def cast(self, array: Array, dtype: Any) -> Array:
        """Convert to one of the module's own types, differentiably."""

    @abstractmethod
    def detach(self, array: Array) -> Array:
        """The same values, with no derivative."""

    @abstractmethod
    def positions(self, count: int, like: Array) -> Array:
        """`0 .. count - 1` in a signed integer type, on the device of `like`."""

    @abstractmethod
    def segment_sum(self, rows: Array, index: Array, count: int) -> Array:
        """`count` sums of the rows, by an index that is in range."""

    @abstractmethod
    def segment_max(self, rows: Array, index: Array, count: int) -> Array:
        """As `segment_sum`. An empty segment gives -inf."""

    def has_float64(self, array: Array) -> bool:
        """Whether its device is sure to have that type, whatever the program's settings."""
        return False

    def fence(self, array: Array) -> Array:
        """The same values, rounded to their type: a compiler may not merge the steps before and after."""
        return array

    def compute_type(self, array: Array) -> Any:
        return getattr(self, compute_type(type_name(array)))
