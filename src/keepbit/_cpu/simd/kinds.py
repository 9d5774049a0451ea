"""What a routine's variable holds, apart from the registers that hold it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from keepbit._cpu.simd.values import BOOL, BYTE_POINTER, F64, I64, Pointer, Record, Value, as_value


class Kind(NamedTuple):
    holder: Any  # `Value`, `Pointer`, `Record`, a tuple's class, or `object` if it is known while compiling
    details: tuple[Any, ...]

    @property
    def is_number(self) -> bool:
        return self.holder is Value and self.details[1] == 1

    def llvm_types(self) -> list[Any]:
        """One for each register."""
        if self.holder is Value:
            element, width, count = self.details
            return [element.llvm(width)] * count
        if issubclass(self.holder, tuple):
            return [each for item in self.details for each in item.llvm_types()]
        return [] if self.holder is object else [BYTE_POINTER]

    def held_in(self, registers: Iterator[Any]) -> Any:
        """A value of this kind, in the next of `registers`."""
        if self.holder is Value:
            element, width, count = self.details
            return Value(element, width, [next(registers) for _ in range(count)])
        if issubclass(self.holder, tuple):
            return tuple_of(self.holder, [item.held_in(registers) for item in self.details])
        return self.details[0] if self.holder is object else self.holder(self.details[0], next(registers))

    def registers_of(self, value: Any) -> list[Any]:
        """Those of `value`, once its numbers are converted to this kind's."""
        if self.holder is Value:
            return as_value(value).to(self.details[0]).registers
        if issubclass(self.holder, tuple):
            pairs = zip(self.details, value, strict=True)
            return [register for kind, item in pairs for register in kind.registers_of(item)]
        return [] if self.holder is object else [value.raw]

    def undefined(self) -> list[Any]:
        return [ir.Constant(each, ir.Undefined) for each in self.llvm_types()]


def tuple_of(holder: Any, items: Iterable[Any]) -> Any:
    return tuple.__new__(holder, items)


def kind_of(value: Any) -> Kind:
    if isinstance(value, (Value, int, float)):
        value = as_value(value)
        return Kind(Value, (value.element, value.width, len(value.registers)))
    if isinstance(value, tuple):
        return Kind(type(value), tuple(map(kind_of, value)))
    if isinstance(value, Pointer):
        return Kind(Pointer, (value.element,))
    return Kind(Record, (value.layout,)) if isinstance(value, Record) else Kind(object, (value,))


def common_kind(first: Kind, second: Kind) -> Kind:
    """Of a variable that two paths reach. Numbers that differ meet in 64 bits."""
    if first == second:
        return first
    if first.is_number and second.is_number:
        return Kind(Value, (F64 if first.details[0].is_float or second.details[0].is_float else I64, 1, 1))
    is_alike = first.holder is second.holder and len(first.details) == len(second.details)
    if is_alike and issubclass(first.holder, tuple):
        return Kind(first.holder, tuple(map(common_kind, first.details, second.details)))
    raise TypeError(f"a variable holds {first} on one path, and {second} on another")


def at_run_time(value: Any) -> Any:
    """With every number traced, and every single integer of 64 bits."""
    if isinstance(value, tuple):
        return tuple_of(type(value), map(at_run_time, value))
    if not isinstance(value, Value):
        return as_value(value) if isinstance(value, (int, float)) else value
    is_narrow = value.width == 1 and not (value.element in (I64, BOOL) or value.element.is_float)
    return value.to(I64) if is_narrow else value
