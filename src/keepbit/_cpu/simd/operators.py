"""What operators mean in routines: the same as in traced functions, on numbers and vectors alike.

So `//` is for numbers that are not negative, and integers wrap at 64 bits.
"""

import operator
from collections.abc import Callable
from typing import Any

from keepbit._cpu.simd.bridge import traced_operator
from keepbit._cpu.simd.memory import read, read_field, write, write_field
from keepbit._cpu.simd.values import BOOL, Pointer, Record, Value, as_value


def _promoting(apply: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Two numbers meet in the wider type; a number that meets a vector takes the vector's."""

    def promoted(left: Any, right: Any) -> Any:
        if all(isinstance(side, Value) and side.width == 1 for side in (left, right)):
            element = max(left.element, right.element, key=lambda own: (own.is_float, own.bits))
            left, right = left.to(element), right.to(element)
        return apply(left, right)

    return promoted


def _truth(number: Any) -> Value:
    value = as_value(number)
    return value if value.element == BOOL else value != 0


def install() -> None:
    for name in ("add", "sub", "mul", "truediv", "floordiv", "and_", "or_", "xor", "lshift", "rshift"):
        for symbol in (name, "i" + name.rstrip("_")):
            traced_operator(getattr(operator, symbol), _promoting(getattr(operator, name)))
    for comparison in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
        traced_operator(comparison, _promoting(comparison))
    traced_operator(operator.neg, operator.neg)
    traced_operator(operator.invert, operator.invert)
    traced_operator(operator.not_, lambda number: ~_truth(number))
    traced_operator(bool, _truth)
    traced_operator(operator.getitem, lambda own, at: own[at] if isinstance(own, tuple) else read(own, at))
    traced_operator(operator.setitem, write)
    traced_operator(getattr, read_field)  # of a record
    traced_operator(setattr, write_field)
    for kind, name, function in (
        (Pointer, "__getitem__", read),
        (Pointer, "__setitem__", write),
        (Record, "__getattr__", read_field),
    ):
        setattr(kind, name, function)
