"""Arithmetic within and across lanes, beyond the operators."""

import functools
import operator
from collections.abc import Callable, Sequence

from llvmlite import ir

from keepbit._cpu.simd import target
from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.values import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    Element,
    Index,
    Pointer,
    Scalar,
    Value,
    as_value,
    builder,
    call_llvm,
    constant,
    llvm_intrinsic,
    shuffle,
    spread,
    unify,
)


def _element(model: Element | Pointer | Value) -> Element:
    return model if isinstance(model, Element) else model.element


@traced
def lanes(model: Element | Pointer | Value) -> int:
    """The lanes of a vector, or of one register once a pointer's or type's data is loaded."""
    return model.lanes if isinstance(model, Value) else _element(model).lanes


@traced
def item_size(model: Element | Pointer) -> int:
    return _element(model).bits // 8


@traced
def compute_type(model: Element | Pointer) -> Element:
    return _element(model).compute


@traced
def splat(number: Scalar, model: Element | Pointer | Value, registers: int = 1) -> Value:
    """`number` in every lane of a vector like `model`, or of registers of its compute type."""
    if isinstance(model, Value):
        return spread(number, model.element, model.width, len(model.registers))
    return spread(number, _element(model).compute, _element(model).lanes, registers)


@traced
def convert(value: Scalar, model: Element | Pointer | Value) -> Value:
    return as_value(value).to(_element(model).compute)


@traced
def select(mask: Scalar, when_true: Scalar, when_false: Scalar) -> Value:
    mask = as_value(mask)
    first, second = unify(when_true, when_false)
    width, count = max(mask.width, first.width), max(len(mask.registers), len(first.registers))
    first, second = (spread(value, first.element, width, count) for value in (first, second))
    return spread(mask, BOOL, width, count).map(builder().select, first, second, element=first.element)


@traced
def maximum(first: Scalar, second: Scalar) -> Value:
    """A NaN in `first` is ignored."""
    first, second = unify(first, second)
    if first.element.is_float and not target.IS_X86:
        return llvm_intrinsic("maxnum", first, second)
    return select(first > second, first, second)


@traced
def minimum(first: Scalar, second: Scalar) -> Value:
    """A NaN in `first` gives `second`."""
    first, second = unify(first, second)
    return select(first < second, first, second)


@traced
def clamp(value: Scalar, low: Scalar, high: Scalar) -> Value:
    return minimum(maximum(value, low), high)


@traced
def align_down(index: Index, step: int) -> Value:
    """`step` is a power of 2."""
    return as_value(index) & -step


@traced
def align_up(index: Index, step: int) -> Value:
    return align_down(index + step - 1, step)


@traced
def absolute(value: Value) -> Value:
    return llvm_intrinsic("fabs", value)


@traced
def is_finite(value: Value) -> Value:
    return absolute(value) < float("inf")


@traced
def fma(first: Scalar, second: Scalar, addend: Scalar) -> Value:
    """`first * second + addend` with an exact product. Nothing else is ever fused but `multiply_add`."""
    first, second, addend = unify(first, second, addend)
    if first.element == F32 and not target.HAS_FMA:
        return (first.to(F64) * second.to(F64) + addend.to(F64)).to(F32)
    return llvm_intrinsic("fma", first, second, addend)


@traced
def multiply_add(first: Scalar, second: Scalar, addend: Scalar) -> Value:
    """Fused only where that is quicker."""
    return llvm_intrinsic("fmuladd", first, second, addend)


def _fold(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    parts = value.split()
    while len(parts) > 1:
        parts = [functools.reduce(combine, parts[n : n + 2]) for n in range(0, len(parts), 2)]
    return parts[0]


def _reduce(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    value = _fold(combine, value)
    while value.width > 2:
        half, register = value.width // 2, value.registers[0]
        low, high = (shuffle(register, register, list(range(at, at + half))) for at in (0, half))
        value = combine(Value(value.element, half, [low]), Value(value.element, half, [high]))
    return combine(lane(value, 0), lane(value, 1))


@traced
def lane(value: Value, position: Index) -> Value:
    (register,) = value.registers
    return Value(value.element, 1, [builder().extract_element(register, as_value(position).registers[0])])


@traced
def add_registers(value: Value) -> Value:
    """One register: the sum of `value`'s registers, lane by lane."""
    return _fold(operator.add, value)


@traced
def max_registers(value: Value) -> Value:
    return _fold(maximum, value)


@traced
def add_lanes(value: Value) -> Value:
    return _reduce(operator.add, value)


@traced
def max_lanes(value: Value) -> Value:
    return _reduce(maximum, value)


@traced
def to_bits(mask: Value) -> Value:
    """A mask of up to 64 lanes as a number, first lane lowest."""
    total = constant(U64, 0)
    for position, register in enumerate(mask.registers):
        bits = builder().zext(builder().bitcast(register, ir.IntType(mask.width)), U64.llvm())
        total |= Value(U64, 1, [bits]) << position * mask.width
    return total


@traced
def any_lane(mask: Value) -> Value:
    return to_bits(_fold(operator.or_, mask)) != 0


@traced
def from_bits(bits: Index, model: Value, order: Sequence[int] | None = None) -> Value:
    """The low bits of a number as a mask for `model`, which has at most 32 lanes.

    `order` names each lane's bit, where that is not the lane's own number.
    """
    width, registers = model.width, []
    element = U32 if model.element.bits == 32 else U64
    for first in range(0, model.lanes, width):
        if target.HAS_MASK_REGISTERS and order is None:
            own = builder().trunc((as_value(bits) >> first).registers[0], ir.IntType(width))
            registers.append(builder().bitcast(own, BOOL.llvm(width)))
        else:
            places = constant(element, [1 << bit for bit in (order or range(32))[first : first + width]])
            registers += ((places & bits) != 0).registers
    return Value(BOOL, width, registers)


@traced
def positions(model: Value) -> Value:
    """0, 1, 2 and so on, as integers of `model`'s size and lanes."""
    element = I64 if model.element.bits == 64 else I32
    starts = range(0, model.lanes, model.width)
    registers = [constant(element, list(range(at, at + model.width))).registers[0] for at in starts]
    return Value(element, model.width, registers)


@traced
def lanes_within(model: Value, start: Index, end: Index) -> Value:
    """A mask of `model`'s lanes from `start` up to `end`, which may lie anywhere."""
    own = positions(model)
    return (own >= clamp(start, 0, model.lanes)) & (own < clamp(end, 0, model.lanes))


@traced
def trailing_zeros(number: Index) -> Value:
    return as_value(number).map(lambda raw: call_llvm("llvm.cttz.i64", raw.type, raw, BOOL.llvm()(0)))


@traced
def leading_zeros(number: Index) -> Value:
    return as_value(number).map(lambda raw: call_llvm("llvm.ctlz.i64", raw.type, raw, BOOL.llvm()(0)))


@traced
def divide(index: Index, size: Index) -> tuple[Value, Value]:
    """`divmod` for numbers that are not negative, without Python's checks."""
    quotient = as_value(index) // size
    return quotient, index - quotient * size
