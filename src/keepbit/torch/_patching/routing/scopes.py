"""A module's scope: the time for which its router is the one on PyTorch's stack of modes."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from keepbit.torch._functions.observers import from_innermost
from keepbit.torch._patching.routing.calls import Args, Kwargs
from keepbit.torch._private.compiler import passes_to_compiler
from keepbit.torch._private.modes import count_modes, exchange, reset
from keepbit.torch._private.stack import end_abandoned_contexts


@passes_to_compiler
def run_under(router: Any, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Call `function` with `router` in place of the caller's, or with none."""
    count = count_modes()
    outer = from_innermost() if count else []
    if router is None and not outer:
        return function(*args, **kwargs)
    inner = outer[1:] if router is None else [*outer[1:], router]
    if router is not None:
        # The compiler cannot break a graph inside `try`, so it traces either all of this function or none.
        router.entered_in_graph = is_dynamo_compiling()
    try:
        exchange(outer, inner)
        results = function(*args, **kwargs)
        exchange(inner, outer)
    except BaseException as error:  # An interrupt may strike halfway through a step, here or in PyTorch.
        try:
            if not is_dynamo_compiling():
                end_abandoned_contexts(error)
            reset(count - len(outer), outer)
        finally:  # It may strike during another error, too.
            reset(count - len(outer), outer)
        raise
    return results
