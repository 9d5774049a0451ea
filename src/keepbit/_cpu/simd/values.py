"""What traced functions compute with: numbers, vectors, pointers and records, each of which emits LLVM IR."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from llvmlite import ir

from keepbit._cpu.simd import target

_builders: list[Any] = []  # Numba's compiler lock keeps this to one thread


def builder() -> Any:
    return _builders[-1]


@contextlib.contextmanager
def building(current: Any) -> Iterator[None]:
    _builders.append(current)
    try:
        yield
    finally:
        _builders.pop()


@dataclass(frozen=True)
class Element:
    """The type of one lane. The 16-bit floats are only stored; they become float32 when loaded."""

    name: str
    bits: int

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    @property
    def is_signed(self) -> bool:
        return self.name.startswith("int")

    @property
    def compute(self) -> "Element":
        return F32 if self.is_float and self.bits == 16 else self

    @property
    def lanes(self) -> int:
        return target.VECTOR_BITS // self.compute.bits

    @functools.cache  # noqa: B019 (the few elements live for ever)
    def llvm(self, width: int = 1) -> Any:
        scalar = {F32: ir.FloatType(), F64: ir.DoubleType()}.get(self, ir.IntType(self.bits))
        return scalar if width == 1 else ir.VectorType(scalar, width)


BOOL = Element("bool", 1)
FLAG = Element("flag", 8)  # a byte that is true unless it is 0
F16, BF16 = Element("float16", 16), Element("bfloat16", 16)
F32, F64 = Element("float32", 32), Element("float64", 64)
I8, I16, I32, I64 = (Element(f"int{bits}", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Element(f"uint{bits}", bits) for bits in (8, 16, 32, 64))
FLOAT_ELEMENTS = {element.name: element for element in (F16, BF16, F32, F64)}


def _binary(on_floats: str, on_signed: str, on_unsigned: str | None = None) -> tuple[Any, Any]:
    def forward(left: Any, right: Any) -> "Value":
        left, right = unify(left, right)
        name = on_signed if left.element.is_signed else on_unsigned or on_signed
        return left.map(getattr(builder(), on_floats if left.element.is_float else name), right)

    return forward, lambda right, left: forward(left, right)


def _comparison(symbol: str) -> Any:
    def compare(left: Any, right: Any) -> "Value":
        left, right = unify(left, right)
        emit = builder()
        if left.element.is_float:
            method = emit.fcmp_unordered if symbol == "!=" else emit.fcmp_ordered
        else:
            method = emit.icmp_signed if left.element.is_signed else emit.icmp_unsigned
        return left.map(lambda a, b: method(symbol, a, b), right, element=BOOL)

    return compare


class Value:
    """One number (`width` 1), or one or more registers of `width` lanes that are worked on together.

    Wider LLVM vectors would do the same, but their masks get packed and unpacked on the way.
    """

    def __init__(self, element: Element, width: int, registers: list[Any]) -> None:
        self.element, self.width, self.registers = element, width, registers

    @property
    def lanes(self) -> int:
        return self.width * len(self.registers)

    def map(self, emit: Callable[..., Any], *others: "Value", element: Element | None = None) -> "Value":
        groups = zip(self.registers, *(other.registers for other in others), strict=True)
        return Value(element or self.element, self.width, [emit(*group) for group in groups])

    def split(self) -> list["Value"]:
        return [Value(self.element, self.width, [register]) for register in self.registers]

    def to(self, element: Element) -> "Value":
        """Convert by value, among the computable types."""
        source, emit = self.element, builder()
        if source.is_float and element.is_float:
            cast = emit.fpext if element.bits > source.bits else emit.fptrunc
        elif source.is_float or element.is_float:
            cast = emit.fptosi if source.is_float else emit.sitofp
        elif element.bits < source.bits:
            cast = emit.trunc
        else:
            cast = emit.sext if source.is_signed else emit.zext
        return self.map(lambda register: cast(register, element.llvm(self.width)), element=element)

    def view(self, element: Element) -> "Value":
        """The same bits as another type of that size."""
        return self.map(
            lambda register: builder().bitcast(register, element.llvm(self.width)), element=element
        )

    __add__, __radd__ = _binary("fadd", "add")
    __sub__, __rsub__ = _binary("fsub", "sub")
    __mul__, __rmul__ = _binary("fmul", "mul")
    __truediv__, __rtruediv__ = _binary("fdiv", "")
    __floordiv__, __rfloordiv__ = _binary("", "udiv")  # for sizes and indices, which are never negative
    __and__, __rand__ = _binary("", "and_")
    __or__, __ror__ = _binary("", "or_")
    __xor__, __rxor__ = _binary("", "xor")
    __lshift__, __rlshift__ = _binary("", "shl")
    __rshift__, __rrshift__ = _binary("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Value":
        return self.map(builder().fneg if self.element.is_float else builder().neg)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a traced function cannot branch on a run-time value; use select, or a routine")


# For annotations. A routine's `int`s and `float`s reach a traced function as `Value`s.
Vector = Value
Scalar = Value | float
Index = Value | int


def constant(element: Element, numbers: Any) -> Value:
    """A number, or a register from a list of numbers."""
    if isinstance(numbers, list):
        return Value(element, len(numbers), [ir.Constant(element.llvm(len(numbers)), numbers)])
    return Value(
        element, 1, [ir.Constant(element.llvm(), float(numbers) if element.is_float else int(numbers))]
    )


def as_value(number: Any) -> Value:
    if isinstance(number, Value):
        return number
    return constant(BOOL if isinstance(number, bool) else F64 if isinstance(number, float) else I64, number)


def shuffle(first: Any, second: Any, order: list[int]) -> Any:
    return builder().shuffle_vector(first, second, ir.Constant(I32.llvm(len(order)), order))


def spread(number: Any, element: Element, width: int, count: int = 1) -> Value:
    """Repeat a number or one register, until it fills `count` registers of `width` lanes."""
    value = number if isinstance(number, Value) else constant(element, number)
    if value.width == 1:
        register = value.to(element).registers[0]
        if width > 1:
            empty = ir.Constant(element.llvm(width), ir.Undefined)
            first = builder().insert_element(empty, register, I32.llvm()(0))
            register = shuffle(first, empty, [0] * width)
        return Value(element, width, [register] * count)
    if (value.element, value.width) != (element, width) or len(value.registers) not in (1, count):
        raise TypeError(f"{value.lanes} lanes of {value.element} met {width * count} of {element}")
    return Value(element, width, value.registers * (count // len(value.registers)))


def unify(*operands: Any) -> list[Value]:
    """Give all operands the type and lanes of the widest; among numbers, of the first that is traced."""
    traced = [operand for operand in operands if isinstance(operand, Value)] or [as_value(operands[0])]
    model = max(traced, key=lambda value: value.lanes)
    return [spread(operand, model.element, model.width, len(model.registers)) for operand in operands]


def call_llvm(name: str, result: Any, *arguments: Any) -> Any:
    module = builder().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def llvm_intrinsic(name: str, *operands: Any) -> Value:
    """Apply an LLVM intrinsic whose operands and result have one type."""
    first, *rest = unify(*operands)
    suffix = f"{'f' if first.element.is_float else 'i'}{first.element.bits}"
    full_name = f"llvm.{name}.{f'v{first.width}' if first.width > 1 else ''}{suffix}"
    return first.map(lambda *registers: call_llvm(full_name, registers[0].type, *registers), *rest)


BYTE_POINTER = ir.IntType(8).as_pointer()


class Pointer:
    """A typed address, with no promise of alignment. Adding to it counts elements."""

    def __init__(self, element: Element, raw: Any) -> None:
        self.element, self.raw = element, raw

    def shifted(self, size: Any) -> "Pointer":
        """The pointer `size` bytes on."""
        return Pointer(self.element, builder().gep(self.raw, as_value(size).to(I64).registers))

    def __add__(self, count: Any) -> "Pointer":
        return self.shifted(count * (self.element.bits // 8))

    # One element, in the compute type. `operators.install` provides these.
    __getitem__: ClassVar[Callable[["Pointer", Any], Any]]
    __setitem__: ClassVar[Callable[["Pointer", Any, Any], None]]

    def typed(self, width: int = 1) -> Any:
        return builder().bitcast(self.raw, self.element.llvm(width).as_pointer())


class Record:
    """The address of a packed named tuple. Annotations call it by that tuple's class."""

    def __init__(self, layout: type, raw: Any) -> None:
        self.layout, self.raw = layout, raw
