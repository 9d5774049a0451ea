"""Named tuples as flat records, which kernels read by field name.

Every field takes 8 bytes. A nested record or a tuple of ints lies after its parent, whose field holds the
distance to it, so a packed record works at any address.
"""

import functools
import struct
import typing
from typing import Annotated, Any

from keepbit._strides.tracing import as_one_step

FIELD_SIZE = 8

Unsigned = Annotated[int, "unsigned"]

_NUMBERS: dict[Any, str] = {int: "q", bool: "q", float: "d", Unsigned: "Q"}


@functools.cache
def field_types(record: type) -> dict[str, Any]:
    return typing.get_type_hints(record, include_extras=True)


def field_offset(record: type, name: str) -> int:
    return FIELD_SIZE * list(field_types(record)).index(name)


def size_of(record: type) -> int:
    return FIELD_SIZE * len(field_types(record))


@functools.cache
def head(record: Any) -> struct.Struct:
    return struct.Struct("=" + "".join(_NUMBERS.get(kind, "q") for kind in field_types(record).values()))


def pack_flat(record: tuple[Any, ...]) -> bytes:
    """The quick way, for a record of numbers alone."""
    return head(type(record)).pack(*record)


def _flatten(record: tuple[Any, ...]) -> tuple[str, list[Any]]:
    """Its format for `struct`, and its numbers."""
    if type(record) is tuple:
        return "q" * len(record), list(record)
    formats, numbers = head(type(record)).format[1:], list(record)
    for place, value in enumerate(record):
        if isinstance(value, tuple):
            own_formats, own_numbers = _flatten(value)
            numbers[place] = FIELD_SIZE * len(numbers)
            formats += own_formats
            numbers += own_numbers
    return formats, numbers


def pack(record: tuple[Any, ...]) -> bytes:
    formats, numbers = _flatten(record)
    return as_one_step(struct.Struct(f"={formats}").pack)(*numbers)
