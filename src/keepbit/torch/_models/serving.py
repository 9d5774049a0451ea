"""Choose how one call of a module is served."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from keepbit.torch._dropout import dropout
from keepbit.torch._internals import (
    is_exporting,
    is_in_autograd_function,
    passes_to_compiler,
    runs_uncompiled,
)
from keepbit.torch._models import checkpoints, devices, dropped_copies, lora, nested
from keepbit.torch._models.blocks import watches
from keepbit.torch._models.calls import Args, Kwargs
from keepbit.torch._models.frames import run_under
from keepbit.torch._models.module_state import any_is_hooked, children_of
from keepbit.torch._models.roles import may_drop
from keepbit.torch._models.routing import Router
from keepbit.torch._models.sampling_router import SamplingRouter

_DROPOUT_FORWARD, _DROPOUT, _SEQUENTIAL_FORWARD = nn.Dropout.forward, F.dropout, nn.Sequential.forward
_NEVER_DROP = frozenset(  # by id, since a patched class hashes in Python
    id(kind)
    for kind in vars(nn).values()
    if isinstance(kind, type) and issubclass(kind, nn.Module) and not may_drop(kind)
)


@passes_to_compiler
def serve(module: nn.Module, method: Callable[..., Any], args: Args, kwargs: Kwargs, from_graph: bool) -> Any:
    """Call `method` for `module`. `from_graph` says that the compiler traced the caller."""
    router, method = _route(module, method, args, kwargs, from_graph)
    results = run_under(router, method, args, kwargs)
    if not from_graph and dropped_copies.LEDGER.originals:
        dropped_copies.release(results)
    return results


@passes_to_compiler
def serve_forward(
    module: nn.Module, forward: Callable[..., Any], bound: Args, args: Args, kwargs: Kwargs, from_graph: bool
) -> Any:
    """`bound` comes before `args`. A module's `_keepbit_around` may call `forward` as it likes."""
    if (around := module.__dict__.get("_keepbit_around")) is None:
        return serve(module, forward, (*bound, *args), kwargs, from_graph)
    return around(module, functools.partial(_resume, module, forward, bound), args, kwargs)


@passes_to_compiler
def serve_method(
    module: nn.Module, method: Callable[..., Any], bound: Args, args: Args, kwargs: Kwargs, from_graph: bool
) -> Any:
    return serve(module, method, (*bound, *args), kwargs, from_graph)


@passes_to_compiler
def _resume(module: nn.Module, forward: Callable[..., Any], bound: Args, /, *args: Any, **kwargs: Any) -> Any:
    return serve(module, forward, (*bound, *args), kwargs, is_dynamo_compiling())


@runs_uncompiled
def _route(
    module: nn.Module, method: Callable[..., Any], args: Args, kwargs: Kwargs, from_graph: bool
) -> tuple[Router | None, Callable[..., Any]]:
    """The function mode for the call, if it needs one, and the function to call."""
    role = getattr(type(module), "_keepbit_role", None)
    if role is None:  # unpatched since another library took the entry
        return None, method
    if role.sampled and (choices := watches.note_call(module)):
        return SamplingRouter(module, from_graph, choices), nested.padding_first(method, args)
    if not role.patched or is_exporting():
        return None, method
    traced = is_dynamo_compiling()
    if not module.training:
        if torch.is_grad_enabled() and not traced:
            lora.warn_of_unpatched_children(module)
        # Any function mode turns off the fast path of torch.nn's transformers, and so changes bits.
        return None, method
    if method is _DROPOUT_FORWARD and F.dropout is _DROPOUT:
        method, needs_mode = _plain_dropout, False
    elif method is _SEQUENTIAL_FORWARD and not traced:
        needs_mode = _any_needs_mode(children_of(module).values())
    elif lora.is_layer(module) and len(args) == 2 and not kwargs and lora.is_fusable(module, method):
        method, needs_mode = lora.fused_forward, _any_needs_mode(lora.other_parts(module))
    else:
        return Router(module, from_graph), method
    if not traced and is_in_autograd_function():
        checkpoints.guard(Router(module, from_graph))
    return Router(module, from_graph) if needs_mode else None, method


@runs_uncompiled
def _plain_dropout(self: nn.Dropout, input: Tensor) -> Tensor:
    if devices.obstacle(input):
        return _DROPOUT(input, self.p, True, self.inplace)
    dropped_copies.note(input)
    return dropout(input, self.p, True, bool(self.inplace))


def _any_needs_mode(children: Collection[nn.Module]) -> bool:
    """Whether a call to one of them may drop, and leave that to its caller's mode."""
    for child in children:
        kind: Any = type(child)
        if id(kind) not in _NEVER_DROP and not (
            hasattr(kind, "_keepbit_role") and kind._keepbit_role.patched
        ):
            return True
    return any_is_hooked(children)
