"""What a back end knows of an operator: the names of its arrays, and its results' types."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from keepbit._contract.arrays import Shape


class Result(NamedTuple):
    """An array that a front end allocates. Its sizes may be symbolic."""

    shape: Shape
    dtype: str
    like: str | None = None  # an operand of this shape, whose layout it takes
    ordered_as: str | None = None  # an operand of this rank, whose order of axes it takes in PyTorch


Results = dict[str, Result]


class Kernel(ABC):
    """A back end serves it by the function `name` of its module for `operator`.

    That function takes the options, and then the operands and results by name. It trusts them: they are
    checked, dense and on one device, with any strides, and may be empty. An absent one is left out.
    A result overlaps nothing, except that it may be the very operand that it is `like`.
    """

    name: str
    operands: tuple[str, ...]
    results: tuple[str, ...] = ("out",)
    packed: tuple[str, ...] = ()  # operands that must be contiguous
    is_by_blocks = False  # no back end has it, so its formula serves, a block of queries at a time

    def __init__(self) -> None:
        self.operator = type(self).__module__.rpartition(".")[2]

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def describe(self, options: Any, /, *args: Any, **infos: Any) -> Results:
        """The results that are wanted, from the operands' `ArrayInfo`s by name."""
