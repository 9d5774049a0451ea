"""The two decorators, and how Numba sees traced values."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import templates
from numba.extending import models, register_model, typeof_impl

from keepbit._cpu.simd.numba_core import (
    Unit,
    compile_unit,
    declarations,
    definitions,
    operators,
    target_context,
)
from keepbit._cpu.simd.values import (
    BOOL,
    BYTE_POINTER,
    F32,
    F64,
    I64,
    Element,
    Pointer,
    Record,
    Value,
    as_value,
    builder,
    building,
)

compiler_lock = global_compiler_lock

_SCALARS = {BOOL: types.boolean, I64: types.int64, F32: types.float32, F64: types.float64}
_ELEMENTS = {scalar: element for element, scalar in _SCALARS.items()}


class _Carried(types.Type):
    """A vector, pointer or record in a routine, or an object that is known while compiling."""

    def __init__(self, kind: type, *details: Any) -> None:
        self.kind, self.details = kind, details
        super().__init__(f"{kind.__name__}{details}")

    @property
    def key(self) -> Any:
        return self.kind, self.details


@register_model(_Carried)
class _CarriedModel(models.PrimitiveModel):
    def __init__(self, manager: Any, carried: _Carried) -> None:
        llvm_type = BYTE_POINTER
        if carried.kind is Value:
            element, width, count = carried.details
            llvm_type = ir.ArrayType(element.llvm(width), count)
        super().__init__(manager, carried, llvm_type)


class Static:
    """Wraps an object, such as a record's class, so that a routine can pass it to traced functions."""

    def __init__(self, value: Any) -> None:
        self.value = value


typeof_impl.register(Element)(lambda element, context: _Carried(object, element))
typeof_impl.register(Static)(lambda static, context: _Carried(object, static.value))
definitions.lower_constant(_Carried)(lambda context, current, kind, value: ir.Constant(BYTE_POINTER, None))


def type_of(value: Any) -> Any:
    if value is None:
        return types.none
    if isinstance(value, Value) and value.width > 1:
        return _Carried(Value, value.element, value.width, len(value.registers))
    if isinstance(value, (Value, float, bool)):
        return _SCALARS.get(as_value(value).element, types.int64)
    if isinstance(value, int):
        return types.IntegerLiteral(value)
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([types.unliteral(type_of(item)) for item in value], type(value))
    if isinstance(value, Pointer):
        return _Carried(Pointer, value.element)
    if isinstance(value, Record):
        return _Carried(Record, value.layout)
    return _Carried(object, value)


def _from_numba(numba_type: Any, raw: Any) -> Any:
    if isinstance(numba_type, types.Literal):
        return numba_type.literal_value
    if isinstance(numba_type, types.BaseTuple):
        items = [_from_numba(item, builder().extract_value(raw, n)) for n, item in enumerate(numba_type)]
        return getattr(numba_type, "instance_class", lambda *items: items)(*items)
    if not isinstance(numba_type, _Carried):
        return None if numba_type == types.none else Value(_ELEMENTS[numba_type], 1, [raw])
    if numba_type.kind is Value:
        element, width, count = numba_type.details
        return Value(element, width, [builder().extract_value(raw, n) for n in range(count)])
    (detail,) = numba_type.details
    return detail if numba_type.kind is object else numba_type.kind(detail, raw)


def _to_numba(value: Any, numba_type: Any) -> Any:
    if isinstance(value, (Pointer, Record)):
        return value.raw
    if isinstance(value, tuple):
        members = [_to_numba(item, kind) for item, kind in zip(value, numba_type, strict=True)]
    elif isinstance(value, Value) and value.width > 1:
        members = value.registers
    elif isinstance(value, (Value, int, float)):
        return as_value(value).to(_ELEMENTS[types.unliteral(numba_type)]).registers[0]
    else:
        return ir.Constant(BYTE_POINTER, None)
    whole = ir.Constant(target_context.get_value_type(numba_type), ir.Undefined)
    for position, member in enumerate(members):
        whole = builder().insert_value(whole, member, position)
    return whole


@functools.cache
def _result_type(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Trace `function` into a throw-away module, to see what it returns."""
    llvm_types = [target_context.get_value_type(kind) for kind in argument_types]
    trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), llvm_types), "trial")
    with building(ir.IRBuilder(trial.append_basic_block())):
        return type_of(function(*map(_from_numba, argument_types, trial.args)))


def _declare(key: Any, signature_for: Callable[[tuple[Any, ...]], Any], lower: Callable[..., Any]) -> Any:
    class Template(templates.AbstractTemplate):
        prefer_literal = True

        def generic(self, argument_types: tuple[Any, ...], keywords: Any) -> Any:
            return None if keywords else signature_for(tuple(argument_types))

    Template.key = key
    declarations.register_global(key, types.Function(Template))
    definitions.lower(key, types.VarArg(types.Any))(lower)
    return Template


def _declare_traced(function: Callable[..., Any]) -> Any:
    def lower(context: Any, current: Any, signature: Any, arguments: Any, loc: Any = None) -> Any:
        with building(current):
            return _to_numba(function(*map(_from_numba, signature.args, arguments)), signature.return_type)

    return _declare(function, lambda kinds: templates.signature(_result_type(function, kinds), *kinds), lower)


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let routines call a function of traced values. Literals, strings and elements arrive as themselves."""
    _declare_traced(function)
    return function


def traced_operator(symbol: Any, function: Callable[..., Any]) -> None:
    """Make `function` the meaning of an operator in routines."""
    operators[symbol] = types.Function(_declare_traced(lambda *operands: function(*operands)))


def traced_fields(read: Callable[..., Any], write: Callable[..., Any]) -> None:
    """Let routines read and set a record's fields as attributes."""

    @declarations.register_attr
    class Fields(templates.AttributeTemplate):
        key = _Carried

        def generic_resolve(self, record: Any, name: str) -> Any:
            return _result_type(read, (record, types.StringLiteral(name)))

    @definitions.lower_getattr_generic(_Carried)
    def lower_read(context: Any, current: Any, record: Any, raw: Any, name: str) -> Any:
        with building(current):
            value = read(_from_numba(record, raw), name)
            return _to_numba(value, type_of(value))

    @definitions.lower_setattr_generic(_Carried)
    def lower_write(context: Any, current: Any, signature: Any, arguments: Any, name: str) -> None:
        with building(current):
            record, value = map(_from_numba, signature.args, arguments)
            write(record, name, value)


@functools.cache
def _compile(function: Callable[..., Any], argument_types: tuple[Any, ...], own_frame: bool) -> Any:
    result = compile_unit(function, argument_types)
    attributes = result.library.get_function(result.fndesc.mangled_name).attributes
    if own_frame:
        attributes.add("noinline")
        attributes.alignstack = 64  # or spilled vectors straddle cache lines
    elif any(isinstance(kind, _Carried) and kind.kind is Value for kind in argument_types):
        attributes.add("alwaysinline")
    return result


def _emit_call(compiled: Any, current: Any, arguments: Any) -> Any:
    # Routines never raise, so their status is not looked at.
    return target_context.call_internal_no_propagate(current, compiled.fndesc, compiled.signature, arguments)[
        1
    ]


def _routine(function: Callable[..., Any], own_frame: bool) -> Callable[..., Any]:
    def compiled(kinds: Any) -> Any:
        return _compile(function, tuple(types.unliteral(kind) for kind in kinds), own_frame)

    def lower(context: Any, current: Any, signature: Any, arguments: Any) -> Any:
        callee = compiled(signature.args)
        context.add_linking_libs([callee.library])
        return _emit_call(callee, current, arguments)

    _declare(function, lambda kinds: compiled(kinds).signature, lower)
    return function


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call a function with loops and branches. It compiles once for each mix of types."""
    return _routine(function, own_frame=False)


def hot_routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """A routine that is never inlined, so that its loops have the registers to themselves."""
    return _routine(function, own_frame=True)


def call_routine(function: Callable[..., Any], arguments: list[Any]) -> tuple[Any, Unit]:
    """Call a routine from outside Numba. Return its result and its unit."""
    kinds = tuple(type_of(argument) for argument in arguments)
    callee = _compile(function, kinds, False)
    result = _emit_call(callee, builder(), list(map(_to_numba, arguments, kinds)))
    return _from_numba(types.unliteral(callee.signature.return_type), result), callee.library
