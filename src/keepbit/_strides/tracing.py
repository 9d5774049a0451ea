"""Integers that write down what is done with them, so that it can be done again to other numbers."""

import math
import operator
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

_Result = TypeVar("_Result")

MISS = object()  # what a replay gives where it does not apply


class Size:
    """Arithmetic gives another `Size`. A comparison gives a bool, and requires that outcome of every replay.

    Any other use requires the very same number, so a replay is never wrong, and at worst does not apply.
    """

    __slots__ = ("is_fixed", "name", "tape", "value")

    def __init__(self, tape: "Tape", name: str, value: Any) -> None:
        self.tape, self.name, self.value, self.is_fixed = tape, name, value, False

    def __index__(self) -> int:
        self.tape.compare("==", self, self.value)
        return self.value

    def __getattr__(self, name: str) -> Any:
        return getattr(int(self), name)

    def __bool__(self) -> bool:
        return not self.tape.compare("==", self, 0)

    def __neg__(self) -> Any:
        return self.tape.compute("-", 0, self)

    def __abs__(self) -> Any:
        return -self if self.tape.compare("<", self, 0) else self

    def __pow__(self, power: Any) -> Any:
        return int(self) ** power


_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "//": "floordiv", "%": "mod", "|": "or", "<<": "lshift"}
_COMPARISONS = {"==": "eq", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_OPERATIONS = {
    symbol: getattr(operator, f"__{name}__") for symbol, name in (_ARITHMETIC | _COMPARISONS).items()
}

for _symbol, _name in _ARITHMETIC.items():
    setattr(Size, f"__{_name}__", lambda self, other, symbol=_symbol: self.tape.compute(symbol, self, other))
    setattr(Size, f"__r{_name}__", lambda self, other, symbol=_symbol: self.tape.compute(symbol, other, self))
for _symbol, _name in _COMPARISONS.items():
    setattr(Size, f"__{_name}__", lambda self, other, symbol=_symbol: self.tape.compare(symbol, self, other))
Size.__hash__ = None  # type: ignore[assignment]  # a dict or a cache would go by identity


def _value(number: Any) -> Any:
    return number.value if type(number) is Size else number


def _is_constant(value: Any) -> bool:
    if type(value) is partial:
        return _is_constant(value.args)
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value.is_fixed if type(value) is Size else type(value) is not list


def _plain(value: Any) -> Any:
    """With numbers in the place of its `Size`s."""
    if type(value) is partial:
        return partial(value.func, *_plain(value.args), **value.keywords)
    return tuple.__new__(type(value), map(_plain, value)) if isinstance(value, tuple) else _value(value)


class Tape:
    """The source of a function from `arguments` to a result."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._lines: dict[str, None] | None = {}  # in order, and each once
        self._globals: dict[str, Any] = {"MISS": MISS, "partial": partial, "new": tuple.__new__}
        self._sizes: dict[str, Size] = {}  # by the expression that gives each
        self._pattern, self.arguments = self._take(arguments, "given")

    def _take(self, value: Any, name: str, depth: int = 0) -> tuple[str, Any]:
        """The pattern that unpacks such a value, and the value with `Size`s for the ints in its tuples."""
        if isinstance(value, tuple):
            parts = [self._take(part, f"{name}_{place}", depth + 1) for place, part in enumerate(value)]
            kind = type(value) if hasattr(value, "_fields") else tuple
            pattern = "".join(f"{pattern}, " for pattern, _ in parts)
            return f"({pattern})", tuple.__new__(kind, [part for _, part in parts])
        if type(value) is int and depth > 1:
            self._require(f"type({name}) is int")
            return name, Size(self, name, value)
        source, own_class = self._source(value), self._source(type(value))
        is_same = "" if type(value) is int else f"{name} is {source} or "
        self._require(f"({is_same}type({name}) is {own_class} and {name} == {source})")
        return name, value

    def _write(self, line: str) -> None:
        if self._lines is None:
            raise RuntimeError("a traced size outlived its tape; return it in a tuple or a partial")
        self._lines[line] = None

    def _require(self, condition: str) -> None:
        self._write(f"if not {condition}: return MISS")

    def _size(self, expression: str, value: Any) -> Size:
        if expression not in self._sizes:
            name = f"size_{len(self._sizes)}"
            self._write(f"{name} = {expression}")
            self._sizes[expression] = Size(self, name, value)
        return self._sizes[expression]

    def _source(self, value: Any) -> str:
        if _is_constant(value):
            if type(value := _plain(value)) is int:
                return repr(value)
            self._globals[name := f"constant_{id(value)}"] = value
            return name
        if type(value) is Size:
            return value.name
        if type(value) is partial:
            keywords = f"**{self._source(value.keywords)}" if value.keywords else ""
            return f"partial({self._listed((value.func, *value.args))}{keywords})"
        if type(value) is list:
            return f"[{self._listed(value)}]"
        items = f"({self._listed(value)})"
        return items if type(value) is tuple else f"new({self._source(type(value))}, {items})"

    def _listed(self, values: Any) -> str:
        return "".join(f"{self._source(value)}, " for value in values)

    def compute(self, symbol: str, left: Any, right: Any) -> Any:
        if not (isinstance(left, (Size, int)) and isinstance(right, (Size, int))):  # a float, or a sequence
            return _OPERATIONS[symbol](*(int(each) if type(each) is Size else each for each in (left, right)))
        value = _OPERATIONS[symbol](_value(left), _value(right))
        match symbol, *(_value(each) if _is_constant(each) else None for each in (left, right)):
            case (_, int(), int()) | ("*", 0, _) | ("*", _, 0):
                return value
            case ("+" | "-", _, 0) | ("*" | "//", _, 1):
                return left
            case ("+", 0, _) | ("*", 1, _):
                return right
        return self._size(f"{self._source(left)} {symbol} {self._source(right)}", value)

    def compare(self, symbol: str, left: Size, right: Any) -> Any:
        if not isinstance(right, (Size, int, float)):
            return NotImplemented
        holds = _OPERATIONS[symbol](left.value, _value(right))
        sides = self._source(left), self._source(right)
        if sides[0] != sides[1] and not _is_constant((left, right)):
            self._require(f"{'' if holds else 'not '}{sides[0]} {symbol} {sides[1]}")
        if holds and symbol == "==":  # from here on one name serves for both, which spares repeated work
            for size in (left, right):
                if type(size) is Size:
                    size.name, size.is_fixed = left.name, _is_constant(left) or _is_constant(right)
        return holds

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        value = function(*map(_value, arguments))
        if _is_constant(arguments):
            return value
        return self._size(f"{self._source(function)}({self._listed(arguments)})", value)

    def finish(self, result: Any) -> Callable[..., Any]:
        """Tuples, lists and `partial`s in the result are made anew at each replay, round the new sizes."""
        self._write(f"return {self._source(result)}")
        unpack = [f"try: {self._pattern} = given", "except (TypeError, ValueError): return MISS"]
        lines, self._lines = ["def replay(given):", *unpack, *(self._lines or ())], None
        exec("\n    ".join(lines), self._globals)
        return self._globals.pop("replay")


def as_one_step(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """A function of numbers that a replay calls again, where tracing into it would fix its outcome."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if type(argument) is Size:
                return argument.tape.call(function, arguments)
        return function(*arguments)

    return call


# Python's own would be right too, but each order of their arguments would need a trace of its own.
minimum: Callable[..., int] = as_one_step(min)
maximum: Callable[..., int] = as_one_step(max)
gcd, lcm = as_one_step(math.gcd), as_one_step(math.lcm)
