"""The names that a class's code uses, for the little that must be known before that code runs."""

import contextlib
import functools
import inspect
import re
from types import CodeType, FunctionType
from typing import Any

_OWN_CLASS_IN_SUPER = re.compile(r"super\(\s*(type\(|\w+\.__class__)")


def own_methods(kind: type) -> list[tuple[str, FunctionType]]:
    """With the getters of properties, and without decorators, `__init__` or what PyTorch defines."""
    found = []
    for base in kind.__mro__:
        for name, member in () if base.__module__.startswith("torch.") else vars(base).items():
            member = member.fget if isinstance(member, property) else member
            method = inspect.unwrap(member) if inspect.isfunction(member) else None
            if inspect.isfunction(method) and name != "__init__":
                found.append((name, method))
    return found


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if inspect.iscode(inner)))


def names_in(*functions: FunctionType) -> set[str]:
    """Of the globals and attributes that they use."""
    return set().union(*(_names(function.__code__) for function in functions))


def values_in(function: FunctionType) -> list[Any]:
    """The globals, closed-over values and constants that it uses."""
    values = [*map(function.__globals__.get, names_in(function)), *function.__code__.co_consts]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


def source_of(function: FunctionType) -> str:
    """Empty if there is none. A wrapper gives its own, and not that of what it wraps."""
    try:
        return inspect.getsource(function.__code__)
    except (OSError, AttributeError):
        return ""


@functools.lru_cache(maxsize=1024)
def allows_subclass(kind: type) -> bool:
    """`super(type(self), self)` and `super(self.__class__, self)` recurse for ever in a subclass."""
    for _, method in own_methods(kind):
        names = names_in(method)
        if "super" in names and names & {"type", "__class__"}:
            source = source_of(method)
            if not source or _OWN_CLASS_IN_SUPER.search(source):
                return False
    return True
