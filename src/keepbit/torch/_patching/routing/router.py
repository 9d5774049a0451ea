"""Send the dropout calls of one module's `forward` to keepbit."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from keepbit.torch._functions import observers
from keepbit.torch._patching import watches
from keepbit.torch._patching.memory import dropped_copies
from keepbit.torch._patching.roles import is_patched, role_of
from keepbit.torch._patching.routing import calls, checkpoints, lora
from keepbit.torch._patching.routing.calls import Args, Kwargs
from keepbit.torch._patching.routing.scopes import run_under
from keepbit.torch._private.compiler import TRACED_CHECKPOINT, runs_uncompiled

_WATCHED = frozenset(id(dropper.function) for dropper in calls.DROPPERS)
_PYTHON_METHODS = {name: method for name, method in vars(torch.Tensor).items() if inspect.isfunction(method)}


class Router(observers.DropoutMode):
    """The function mode of one call to one module.

    Only the innermost module's router is on PyTorch's stack. So an operator pays for one mode however deep
    it lies, and what serves a call never depends on who called the module, which a checkpoint changes.
    """

    def __init__(self, module: nn.Module, from_graph: bool, choices: tuple[watches.Watch, ...] = ()) -> None:
        self.module, self.from_graph, self.choices = module, from_graph, choices
        self.entered_in_graph = False

    def has_ended(self) -> bool:
        """Whether a new call of the module would drop in another way."""
        choices = watches.choices_of(self.module)
        return choices[-1:] != self.choices[-1:] or not (choices or is_patched(self.module))

    @runs_uncompiled
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if not is_dynamo_compiling() and id(function) not in _WATCHED:  # nearly every call
            return function(*args, **kwargs) if kwargs else function(*args)
        kwargs = kwargs or {}
        dropper = calls.find(function)
        if dropper is None:
            return self.pass_on(function, args, kwargs)
        is_wanted = dropper.drops(args, kwargs) or (
            dropper.data.name == "query"
            and role_of(self.module).serves_all_attention
            and self.module.training
        )
        return (dropper.serve if is_wanted and self.follows_into_backward() else function)(*args, **kwargs)

    def pass_on(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """The compiler would have treated two kinds of function otherwise with no mode."""
        if not is_dynamo_compiling():
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if function is _PYTHON_METHODS.get(name):  # It cannot trace the insides of `unflatten`, say.
            return getattr(args[0], name)(*args[1:], **kwargs)
        if function is TRACED_CHECKPOINT and self.follows_into_backward():  # Its body would see no mode.
            body = args[0]

            def routed(*inputs: Any, **options: Any) -> Any:
                return run_under(type(self)(self.module, True, self.choices), body, inputs, options)

            args = (routed, *args[1:])
        return function(*args, **kwargs)

    def adjust(self, op: str, data: Any, p: Any, training: Any, seed: Any) -> tuple[Any, Any, Any]:
        if op == "dropout":
            dropped_copies.note(data)
        return p, training, seed

    def follows_into_backward(self) -> bool:
        """See to it that a checkpoint would route the call in hand again, or return False."""
        if not is_dynamo_compiling():
            return self._follow_checkpoints()
        if self.entered_in_graph:
            return True  # A checkpoint inside the graph is traced once, for both passes.
        if not self.from_graph:
            return False  # A function compiled on its own may be called from anywhere, and may not be broken.
        # The module's graph is broken, so a checkpoint may lie between its start and this piece. With grad
        # on, that is the non-reentrant kind, which raises should the piece come to be reused inside one.
        if torch.is_grad_enabled() and not checkpoints.is_any_in_scope():
            return True
        return torch.compiler.disable(self._follow_checkpoints)()

    def _follow_checkpoints(self) -> bool:
        if is_patched(self.module):
            lora.warn_of_late_layers(self.module, "They get one-bit dropout, but keep a dropped copy")
        return checkpoints.follow(self)
