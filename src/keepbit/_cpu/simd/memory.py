"""Pointers, loads, stores and records."""

import typing
from typing import Any

from llvmlite import binding, ir

from keepbit._cpu import records
from keepbit._cpu.schedule import CACHE_LINE
from keepbit._cpu.simd import half, target
from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.values import (
    BOOL,
    BYTE_POINTER,
    F16,
    F64,
    I32,
    I64,
    U8,
    Element,
    Index,
    Pointer,
    Record,
    Scalar,
    Value,
    as_value,
    builder,
    call_llvm,
    llvm_intrinsic,
    spread,
)

Place = Pointer | Record | Index  # a number is an address


def _raw(place: Place) -> ir.Value:
    if isinstance(place, (Pointer, Record)):
        return place.raw
    return builder().inttoptr(as_value(place).registers[0], BYTE_POINTER)


@traced
def pointer(model: Element | Pointer, place: Place) -> Pointer:
    """A pointer of `model`'s type to an address, or to where another pointer points."""
    return Pointer(model if isinstance(model, Element) else model.element, _raw(place))


@traced
def address(place: Pointer | Record) -> Value:
    return Value(I64, 1, [builder().ptrtoint(place.raw, I64.llvm())])


@traced
def shifted(place: Pointer, size: Index) -> Pointer:
    """The pointer `size` bytes on."""
    return place.shifted(size)


@traced
def on_stack(element: Element, count: int) -> Pointer:
    with builder().goto_entry_block():
        builder().position_at_start(builder().block)
        space = builder().alloca(element.llvm(), count)
        space.align = CACHE_LINE
    return Pointer(element, builder().bitcast(space, BYTE_POINTER))


def load_stored(source: Pointer, width: int, count: int = 1) -> Value:
    """Load without converting."""
    registers = [builder().load((source + n * width).typed(width), align=1) for n in range(count)]
    return Value(source.element, width, registers)


def _computable(stored: Value) -> Value:
    return stored if stored.element == stored.element.compute else half.widen(stored)


def _storable(value: Scalar, element: Element) -> Value:
    if not isinstance(value, Value):
        value = spread(value, element.compute, 1)
    if value.element == element:
        return value
    value = _computable(value).to(element.compute)
    return value if element == element.compute else half.round_to(value, element)


@traced
def load(source: Pointer, registers: int = 1) -> Value:
    """Whole registers of the compute type."""
    return _computable(load_stored(source, source.element.lanes, registers))


@traced
def load_like(source: Pointer, model: Value) -> Value:
    """As many lanes as `model` has."""
    return _computable(load_stored(source, model.width, len(model.registers)))


@traced
def store(destination: Pointer, value: Scalar) -> None:
    """Store all lanes, rounded to the destination's type."""
    value = _storable(value, destination.element)
    for position, register in enumerate(value.registers):
        builder().store(register, (destination + position * value.width).typed(value.width), align=1)


def _store_streaming(destination: Pointer, value: Value) -> None:
    if destination.element == F16 != value.element:
        # Or `put` would round once for both stores, and the plain one could not round into memory.
        value = llvm_intrinsic("arithmetic.fence", value)
    value = _storable(value, destination.element)
    hint = builder().module.add_metadata([I32.llvm()(1)])
    for position, register in enumerate(value.registers):
        place = (destination + position * value.width).typed(value.width)
        builder().store(register, place, align=value.width * value.element.bits // 8).set_metadata(
            "nontemporal", hint
        )
    # Without this, LLVM merges the two stores of `put` into a plain one.
    builder().asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


@traced
def put(destination: Pointer, value: Value, streaming: Value | bool) -> None:
    """`store`, past the caches if `streaming`. That needs an aligned destination, and `fence` afterwards."""
    with builder().if_else(as_value(streaming).registers[0]) as (past_caches, as_usual):
        with past_caches:
            _store_streaming(destination, value)
        with as_usual:
            store(destination, value)


@traced
def fence() -> None:
    if target.IS_X86:
        call_llvm("llvm.x86.sse.sfence", ir.VoidType())


def pin(value: Value) -> None:
    """Have `value` computed by here. LLVM would otherwise put that off until its first use."""
    if binding.llvm_version_info < (20,):  # it has no such hint, which only speed depends on
        return
    use = builder().module.declare_intrinsic(
        "llvm.fake.use", (), ir.FunctionType(ir.VoidType(), [], var_arg=True)
    )
    for raw in value.registers:
        builder().call(use, [raw])


@traced
def rounded_as(value: Value, model: Pointer) -> Value:
    """What storing `value` through `model` and loading it again would give."""
    return _computable(_storable(value, model.element))


@traced
def prefetch(place: Place, size: int = CACHE_LINE) -> None:
    """Ask for `size` bytes. Any address is safe."""
    read, every_level, data = (I32.llvm()(number) for number in (0, 3, 1))
    for offset in range(0, size, CACHE_LINE):
        line = Pointer(U8, _raw(place)).shifted(offset).raw
        call_llvm("llvm.prefetch.p0", ir.VoidType(), line, read, every_level, data)


@traced
def prefetch_like(place: Pointer, model: Value) -> None:
    """Ask for as many elements as `model` has lanes."""
    prefetch(place, model.lanes * place.element.bits // 8)


@traced
def copy_bytes(destination: Place, source: Place, size: Index) -> None:
    operands = _raw(destination), _raw(source), as_value(size).registers[0], BOOL.llvm()(0)
    call_llvm("llvm.memcpy.p0.p0.i64", ir.VoidType(), *operands)


@traced
def fill_bytes(destination: Place, byte: Index, size: Index) -> None:
    operands = (
        _raw(destination),
        spread(byte, U8, 1).registers[0],
        as_value(size).registers[0],
        BOOL.llvm()(0),
    )
    call_llvm("llvm.memset.p0.i64", ir.VoidType(), *operands)


def read(source: Pointer, index: Index) -> Value:
    """`source[index]`."""
    return _computable(load_stored(source + index, 1))


def write(destination: Pointer, index: Index, value: Scalar) -> None:
    """`destination[index] = value`."""
    store(destination + index, value)


@traced
def record_at(layout: type, place: Place) -> Record:
    return Record(layout, _raw(place))


@traced
def record_on_stack(layout: type) -> Record:
    return Record(layout, on_stack(U8, records.size_of(layout)).raw)


@traced
def field(record: Record, name: str) -> Pointer:
    element = F64 if records.field_types(record.layout)[name] is float else I64
    return Pointer(element, record.raw).shifted(records.field_offset(record.layout, name))


def read_field(record: Record, name: str) -> Value | Pointer | Record:
    kind, value = records.field_types(record.layout)[name], read(field(record, name), 0)
    if kind is bool:
        return value != 0
    if typing.get_origin(kind) is tuple:
        return Pointer(I64, record.raw).shifted(value)
    if hasattr(kind, "_fields"):
        return Record(kind, Pointer(U8, record.raw).shifted(value).raw)
    return value


@traced
def read_fields(record: Any) -> Any:
    """A flat record's values.

    LLVM would read a field again after every store, which might have changed it.
    """
    return record.layout._make(read_field(record, name) for name in record.layout._fields)


def write_field(record: Record, name: str, value: Scalar) -> None:
    store(field(record, name), value)
