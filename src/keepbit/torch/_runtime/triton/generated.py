"""Functions that are written out for one signature.

A small call spends its time in Python. With no loops and no inner calls, it takes a quarter less.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any, NamedTuple


class Code(NamedTuple):
    """Statements, and the values of the globals that they read."""

    lines: list[str]
    values: Mapping[str, Any]


@functools.lru_cache(maxsize=1024)  # Sizes are globals, so a new shape has the same source.
def _compiled(name: str, source: str) -> CodeType:
    return compile(source, f"<keepbit {name}>", "exec")


def listed(names: Iterable[str | None]) -> str:
    """As a tuple, or a call's arguments."""
    return "".join(f"{name}, " for name in names)


def define(name: str, parameters: Iterable[str], *body: Code) -> Callable[..., Any]:
    lines = [f"def {name}({listed(parameters)}):", *(line for code in body for line in code.lines)]
    namespace = {name: value for code in body for name, value in code.values.items()}
    exec(_compiled(name, "\n    ".join(lines)), namespace)
    function = namespace.pop(name)
    if hidden := namespace.keys() & function.__code__.co_varnames:
        raise NameError(f"{name}'s variables {sorted(hidden)} hide globals that it needs")
    return function
