"""The two decorators, and how Numba sees traced values. All use of Numba's inner workings is here."""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import compiler, imputils, types
from numba.core.codegen import CodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model, typeof_impl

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
imputils.lower_constant(_Carried)(lambda context, current, kind, value: ir.Constant(BYTE_POINTER, None))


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
        return tuple(_from_numba(item, builder().extract_value(raw, n)) for n, item in enumerate(numba_type))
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
    whole = ir.Constant(cpu_target.target_context.get_value_type(numba_type), ir.Undefined)
    for position, member in enumerate(members):
        whole = builder().insert_value(whole, member, position)
    return whole


@functools.cache
def _result_type(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Trace `function` into a throw-away module, to see what it returns."""
    llvm_types = [cpu_target.target_context.get_value_type(kind) for kind in argument_types]
    trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), llvm_types), "trial")
    with building(ir.IRBuilder(trial.append_basic_block())):
        return type_of(function(*map(_from_numba, argument_types, trial.args)))


def _lower_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, current: Any, signature: Any, arguments: Any) -> Any:
        with building(current):
            return _to_numba(function(*map(_from_numba, signature.args, arguments)), signature.return_type)

    return lower


def _declare(key: Any, signature_for: Callable[[tuple[Any, ...]], Any]) -> None:
    class Template(templates.AbstractTemplate):
        prefer_literal = True

        def generic(self, argument_types: tuple[Any, ...], keywords: Any) -> Any:
            return None if keywords else signature_for(tuple(argument_types))

    Template.key = key
    templates.infer_global(key, types.Function(Template))


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let routines call a function of traced values. Literals, strings and elements arrive as themselves."""
    _declare(function, lambda kinds: templates.signature(_result_type(function, kinds), *kinds))
    lower_builtin(function, types.VarArg(types.Any))(_lower_traced(function))
    return function


def traced_operator(symbol: Any, function: Callable[..., Any], count: int) -> None:
    """Let routines use an operator of `count` operands on vectors and pointers."""

    def signature_for(kinds: tuple[Any, ...]) -> Any:
        if any(isinstance(kind, _Carried) for kind in kinds):
            return templates.signature(_result_type(function, kinds), *kinds)
        return None

    _declare(symbol, signature_for)
    for pattern in itertools.product((_Carried, types.Any), repeat=count):
        if _Carried in pattern:
            lower_builtin(symbol, *pattern)(_lower_traced(function))


def traced_fields(read: Callable[..., Any], write: Callable[..., Any]) -> None:
    """Let routines read and set a record's fields as attributes."""

    @templates.infer_getattr
    class Fields(templates.AttributeTemplate):
        key = _Carried

        def generic_resolve(self, record: Any, name: str) -> Any:
            return _result_type(read, (record, types.StringLiteral(name)))

    @imputils.lower_getattr_generic(_Carried)
    def lower_read(context: Any, current: Any, record: Any, raw: Any, name: str) -> Any:
        with building(current):
            value = read(_from_numba(record, raw), name)
            return _to_numba(value, type_of(value))

    @imputils.lower_setattr_generic(_Carried)
    def lower_write(context: Any, current: Any, signature: Any, arguments: Any, name: str) -> None:
        with building(current):
            record, value = map(_from_numba, signature.args, arguments)
            write(record, name, value)


for _name in ("add", "sub", "mul", "truediv", "and_", "or_", "xor", "lshift", "rshift"):
    for _symbol in (getattr(operator, _name), getattr(operator, "i" + _name.rstrip("_"))):
        traced_operator(_symbol, getattr(operator, _name), 2)
for _symbol in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
    traced_operator(_symbol, _symbol, 2)
for _symbol in (operator.neg, operator.invert):
    traced_operator(_symbol, _symbol, 1)


class Unit(CodeLibrary):
    """One routine's IR, as Numba emits it, and the units that it calls.

    Numba's own library would optimise and assemble a routine again inside every caller.
    """

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.callees: list[Any] = []
        self.module: Any = None

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def add_ir_module(self, module: Any) -> None:
        self.module = module

    def finalize(self) -> None:
        self._finalized = True

    def get_function(self, name: str) -> Any:
        return self.module.get_global(name)

    def get_llvm_str(self) -> str:
        return str(self.module)

    get_asm_str = get_llvm_str


@functools.cache
def _compile(function: Callable[..., Any], argument_types: tuple[Any, ...], own_frame: bool) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.nrt = False
    flags.error_model = "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    unit = Unit(function.__name__)
    result = compiler.compile_extra(*contexts, function, argument_types, None, flags, {}, library=unit)
    attributes = unit.get_function(result.fndesc.mangled_name).attributes
    if own_frame:
        attributes.add("noinline")
        attributes.alignstack = 64  # or spilled vectors straddle cache lines
    elif any(isinstance(kind, _Carried) and kind.kind is Value for kind in argument_types):
        attributes.add("alwaysinline")
    return result


def _emit_call(compiled: Any, current: Any, arguments: Any) -> Any:
    context = cpu_target.target_context
    # Routines never raise, so their status is not looked at.
    return context.call_internal_no_propagate(current, compiled.fndesc, compiled.signature, arguments)[1]


def _routine(function: Callable[..., Any], own_frame: bool) -> Callable[..., Any]:
    def compiled(kinds: Any) -> Any:
        return _compile(function, tuple(types.unliteral(kind) for kind in kinds), own_frame)

    def signature_for(kinds: tuple[Any, ...]) -> Any:
        return (
            compiled(kinds).signature if len(kinds) == len(inspect.signature(function).parameters) else None
        )

    def lower(context: Any, current: Any, signature: Any, arguments: Any) -> Any:
        callee = compiled(signature.args)
        context.add_linking_libs([callee.library])
        return _emit_call(callee, current, arguments)

    _declare(function, signature_for)
    lower_builtin(function, types.VarArg(types.Any))(lower)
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
