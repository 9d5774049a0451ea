"""Choose how one call of a module is served."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from keepbit.torch._patching import watches
from keepbit.torch._patching.memory import dropped_copies
from keepbit.torch._patching.routing import checkpoints, lora, shortcuts
from keepbit.torch._patching.routing.calls import Args, Kwargs
from keepbit.torch._patching.routing.router import Router
from keepbit.torch._patching.routing.scopes import run_under
from keepbit.torch._patching.sampling import nested
from keepbit.torch._patching.sampling.router import SamplingRouter
from keepbit.torch._private.autograd import is_in_backward, may_run_again
from keepbit.torch._private.compiler import is_exporting, passes_to_compiler, runs_uncompiled

Method = Callable[..., Any]


@passes_to_compiler
def serve(
    module: nn.Module, name: str, method: Method, bound: Args, args: Args, kwargs: Kwargs, from_graph: bool
) -> Any:
    """Call `method(*bound, *args, **kwargs)`. `from_graph` says that the compiler traced the caller.

    A module may have `_keepbit_around(module, forward, args, kwargs)`, which calls `forward` as it likes.
    """
    if name == "forward" and "_keepbit_around" in module.__dict__:
        forward = functools.partial(_resume, module, method, bound)
        return module.__dict__["_keepbit_around"](module, forward, args, kwargs)
    args = bound + args
    router, method = _route(module, method, args, kwargs, from_graph)
    results = run_under(router, method, args, kwargs)
    if type(router) is SamplingRouter:
        router.note_return(name or "forward")
    if not from_graph and dropped_copies.LEDGER.recent:
        dropped_copies.release(results)
    return results


@passes_to_compiler
def _resume(module: nn.Module, forward: Method, bound: Args, /, *args: Any, **kwargs: Any) -> Any:
    return serve(module, "", forward, bound, args, kwargs, is_dynamo_compiling())


@runs_uncompiled
def _route(
    module: nn.Module, method: Method, args: Args, kwargs: Kwargs, from_graph: bool
) -> tuple[Router | None, Method]:
    """The function mode for the call, if it needs one, and the function to call."""
    role = getattr(type(module), "_keepbit_role", None)
    if role is None:  # unpatched since another library took the entry
        return None, method
    traced = is_dynamo_compiling()
    if role.sampled and (choices := watches.note_call(module)):
        if method is nested.ENCODER_FORWARD and not traced:
            return None, method
        return SamplingRouter(module, from_graph, choices), nested.padding_first(method, args)
    if not role.patched or is_exporting():
        return None, method
    if not module.training:
        if torch.is_grad_enabled() and not traced:
            lora.warn_of_late_layers(module, "In a model that is in eval mode, their dropout is PyTorch's")
        # Any function mode turns off the fast path of torch.nn's transformers, and so changes bits.
        return None, method
    if not traced and is_in_backward() and checkpoints.repeats_stock_run():  # it was patched since
        return None, method
    if (shortcut := shortcuts.find(module, role, method, args, kwargs, traced)) is None:
        return Router(module, from_graph), method
    stand_in, callees = shortcut
    if stand_in is not method and not traced and may_run_again():
        checkpoints.guard(Router(module, from_graph))
    return Router(module, from_graph) if callees and shortcuts.any_needs_mode(callees) else None, stand_in
