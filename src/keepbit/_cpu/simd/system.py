"""Atomic operations, and C's functions and data."""

from typing import Any

from llvmlite import ir

from keepbit._cpu.simd import target
from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.memory import address
from keepbit._cpu.simd.values import I32, I64, U8, Pointer, Record, Value, as_value, builder, call_llvm


def _word(argument: Any) -> Any:
    value = address(argument) if isinstance(argument, (Pointer, Record)) else as_value(argument)
    return value.to(I64).registers[0]


@traced
def call_c(function: Any, *arguments: Any) -> Value:
    """Call a C function by name or address. Arguments and result are integers or pointers."""
    words = [_word(argument) for argument in arguments]
    if isinstance(function, str):
        return Value(I64, 1, [call_llvm(function, I64.llvm(), *words)])
    signature = ir.FunctionType(I64.llvm(), [I64.llvm()] * len(words))
    return Value(I64, 1, [builder().call(builder().inttoptr(_word(function), signature.as_pointer()), words)])


@traced
def provided(name: str) -> Pointer:
    """The address that `cache.provide_symbol` gave for `name`. Machine code on disk can hold no address."""
    module = builder().module
    return Pointer(U8, module.globals.get(name) or ir.GlobalVariable(module, U8.llvm(), name))


@traced
def atomic_load(place: Pointer) -> Value:
    return Value(I64, 1, [builder().load_atomic(place.typed(), "seq_cst", 8)])


@traced
def atomic_add(place: Pointer, amount: Any) -> Value:
    """Return the value from before."""
    return Value(I64, 1, [builder().atomic_rmw("add", place.typed(), _word(amount), "seq_cst")])


@traced
def atomic_swap(place: Pointer, value: Any) -> Value:
    return Value(I64, 1, [builder().atomic_rmw("xchg", place.typed(), _word(value), "seq_cst")])


@traced
def atomic_replace(place: Pointer, expected: Any, value: Any) -> Value:
    """Store `value` if `expected` is there, and say whether it was."""
    outcome = builder().cmpxchg(place.typed(), _word(expected), _word(value), "seq_cst", "seq_cst")
    return Value(I64, 1, [builder().extract_value(outcome, 0)]) == expected


@traced
def pause() -> None:
    """One turn of a spin loop."""
    if target.IS_X86:
        call_llvm("llvm.x86.sse2.pause", ir.VoidType())
    elif target.TRIPLE.startswith(("aarch64", "arm64")):
        call_llvm("llvm.aarch64.isb", ir.VoidType(), I32.llvm()(15))
