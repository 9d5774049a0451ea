"""A module's scope: where it begins on the stack of modes, and what lies in it on Python's stack."""

import inspect
from collections.abc import Callable, Iterator
from itertools import takewhile
from types import FrameType
from typing import Any

from torch.compiler import is_dynamo_compiling

from keepbit.torch import _modes
from keepbit.torch._internals import passes_to_compiler
from keepbit.torch._models.calls import Args, Kwargs


@passes_to_compiler
def run_under(router: Any, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Call `function` with `router` in place of the caller's, or with none."""
    outer = _modes.from_innermost() if _modes.count_modes() else []
    if router is None and not outer:
        return function(*args, **kwargs)
    inner = outer[1:] if router is None else [*outer[1:], router]
    if router is not None:
        # The compiler cannot break a graph inside `try`, so it traces either all of this function or none.
        router.entered_in_graph = is_dynamo_compiling()
    _modes.exchange(outer, inner)
    try:
        return function(*args, **kwargs)
    finally:
        _modes.exchange(inner, outer)


def callers() -> Iterator[FrameType]:
    """From the inside out."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def callers_in_scope() -> Iterator[FrameType]:
    """As far as the call of the innermost patched or sampled module."""
    return takewhile(lambda frame: frame.f_code is not run_under.__code__, callers())
