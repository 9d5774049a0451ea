"""What every front end and back end knows of a kernel: the names of its arrays, and its results' types."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from keepbit._contract.arrays import Shape


class Result(NamedTuple):
    """An array that a front end allocates. Its sizes may be symbolic."""

    shape: Shape
    dtype: str
    like: str | None = None  # an operand of this shape, whose layout it takes
    ordered_as: str | None = None  # an operand of this rank, whose order of axes it takes in PyTorch


@dataclass(frozen=True, eq=False)
class Kernel:
    """A back end serves it by the function `name` of its module for `operator`.

    That function takes the options, and then the operands and results by name. It trusts them: they are
    checked, dense and on one device, with any strides, and may be empty. An absent one is left out.
    A result overlaps nothing, except that it may be the very operand that it is `like`.
    """

    operator: str
    name: str
    operands: tuple[str, ...]
    results: tuple[str, ...]
    describe: Callable[..., dict[str, Result]]  # those that are wanted, from the options and `ArrayInfo`s
    packed: tuple[str, ...] = ()  # operands that must be contiguous
