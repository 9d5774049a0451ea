"""The one cache of prepared calls, in which sizes are data.

Checks and plans are plain Python on shapes and strides, and take far longer than a small kernel. Real batches
seldom repeat a shape, but they do repeat a kind of layout: the same types, ranks and options, and the same
axes dense or broadcast. Calls of one kind take the same branches. So one of them is traced, and the others
replay its arithmetic alone.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from keepbit._strides.tracing import MISS, Tape

_Result = TypeVar("_Result")

_MOST_ENTRIES = 1024
_MOST_TRACES = 32  # of one function for one subject
_MISSES_TO_REPLACE = 64  # a trace, so that sizes which take ever new branches are not traced at each call

_misses = itertools.count()


def _kind(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_kind, value))
    return int if type(value) is int else value


@functools.cache
def _history(function: Any, subject: Any) -> tuple[list[Callable[..., Any]], set[int]]:
    """The traces, newest first, and the hashes of the kinds that have been seen."""
    return [], set()


@functools.lru_cache(_MOST_ENTRIES, typed=True)
def prepared(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """`function(*arguments)`, which depends on nothing else. The first is a kernel or an operator.

    Each int inside a tuple is a size. A size may be returned in a tuple or as a `partial`'s argument, but not
    in a closure or another object.
    """
    traces, seen = _history(function, arguments[0])
    for trace in traces:
        if (result := trace(arguments)) is not MISS:
            return result
    result = function(*arguments)
    kind = hash(tuple(_kind(each) if isinstance(each, tuple) else each for each in arguments))
    # A trace costs ten plain calls, so a kind that comes only once gets none.
    if kind in seen and (len(traces) < _MOST_TRACES or next(_misses) % _MISSES_TO_REPLACE == 0):
        tape = Tape(arguments)
        traces[:] = [tape.finish(function(*tape.arguments)), *traces[: _MOST_TRACES - 1]]
    elif len(seen) >= _MOST_ENTRIES:
        seen.clear()
    seen.add(kind)
    return result


def forget() -> None:
    prepared.cache_clear()
    _history.cache_clear()
