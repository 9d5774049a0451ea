"""The two kinds of function that kernels are made of, and calling either from a routine."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from keepbit._cpu.simd.kinds import Kind, at_run_time, kind_of
from keepbit._cpu.simd.numba_core import Body, Meanings
from keepbit._cpu.simd.values import Value, builder, building, call_llvm

_meanings: Meanings = {}
_numbers = itertools.count()


class Unit(NamedTuple):
    """One routine, for one mix of kinds."""

    name: str
    text: str  # a module of LLVM's, which only declares the units that it calls
    callees: list["Unit"]
    result: Kind
    has_own_frame: bool


class Caller(ir.Module):
    """A module that notes the units which it calls."""

    def __init__(self) -> None:
        super().__init__()
        self.callees: list[Unit] = []


def traced_operator(symbol: Any, function: Callable[..., Any]) -> None:
    """Make `function` the meaning of an operator in routines. An integer that it gives stays known."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        return result if type(result) is int else at_run_time(result)

    _meanings[symbol] = call


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let routines call a function of traced values. Literals, strings and elements arrive as themselves."""
    traced_operator(function, function)
    return function


@functools.cache
def _unit(function: Callable[..., Any], parameters: Kind, own_frame: bool) -> Unit:
    name = f"{function.__qualname__}.{next(_numbers)}"
    widened: dict[str, Kind] = {}
    while True:  # again, if a loop has turned out to widen a variable
        module = Caller()
        native = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters.llvm_types()), name)
        with building(ir.IRBuilder(native.append_basic_block())):
            body = Body(function, parameters.held_in(iter(native.args)), _meanings, widened)
            if (result := body.trace()) is not None:
                break
    native.return_value.type = ir.LiteralStructType(result.llvm_types())
    if own_frame:
        native.attributes.add("noinline")
        native.attributes.alignstack = 64  # or spilled vectors straddle cache lines
    elif any(kind.holder is Value and not kind.is_number for kind in parameters.details):
        native.attributes.add("alwaysinline")
    return Unit(name, str(module), module.callees, result, own_frame)


def call_routine(function: Callable[..., Any], arguments: Sequence[Any], own_frame: bool = False) -> Any:
    """From a function of a `Caller`."""
    parameters = kind_of(tuple(arguments))
    unit = _unit(function, parameters, own_frame)
    builder().module.callees.append(unit)
    types = unit.result.llvm_types()
    result = call_llvm(unit.name, ir.LiteralStructType(types), *parameters.registers_of(arguments))
    return unit.result.held_in(builder().extract_value(result, place) for place in range(len(types)))


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call a function with loops and branches. It compiles once for each mix of kinds."""
    _meanings[function] = lambda *arguments: call_routine(function, arguments)
    return function


def hot_routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """A routine that is never inlined, so that its loops have the registers to themselves."""
    _meanings[function] = lambda *arguments: call_routine(function, arguments, own_frame=True)
    return function
