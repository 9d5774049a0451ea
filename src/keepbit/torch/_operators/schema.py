"""An operator's options, a nested `NamedTuple`, as the flat arguments of a PyTorch schema."""

from collections.abc import Iterator
from typing import Any, get_origin

import torch

_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    float: "float",
    int: "SymInt",
    Any: "SymInt",  # a position, which another front end may trace
    int | None: "SymInt?",
    tuple: "SymInt[]",
    torch.dtype: "ScalarType",
}


def declare(options_type: Any, prefix: str = "") -> list[str]:
    """The schema's arguments, in the order of `flatten`."""
    arguments = []
    for name, kind in options_type.__annotations__.items():
        if hasattr(kind, "_fields"):
            arguments += declare(kind, f"{name}_")
        else:
            arguments.append(f"{_SCHEMA_TYPES[tuple if get_origin(kind) is tuple else kind]} {prefix}{name}")
    return arguments


def flatten(options: Any) -> list[Any]:
    values = []
    for value in options:
        values += flatten(value) if isinstance(value, tuple) and hasattr(value, "_fields") else [value]
    return values


def unflatten(options_type: Any, values: Iterator[Any]) -> Any:
    fields = []
    for kind in options_type.__annotations__.values():
        value = unflatten(kind, values) if hasattr(kind, "_fields") else next(values)
        fields.append(tuple(value) if isinstance(value, list) else value)
    return options_type(*fields)
