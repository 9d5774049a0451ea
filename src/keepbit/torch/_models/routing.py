"""Send the dropout calls of one module's `forward` to keepbit."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from keepbit.torch import _modes
from keepbit.torch._internals import passes_to_compiler, runs_uncompiled
from keepbit.torch._models import calls, checkpoints, dropped_copies, lora
from keepbit.torch._models.blocks import watches
from keepbit.torch._models.calls import Args, Kwargs
from keepbit.torch._models.frames import run_under
from keepbit.torch._models.roles import is_patched, role_of

_WATCHED = frozenset(id(dropper.function) for dropper in calls.DROPPERS)
_PYTHON_METHODS = {name: method for name, method in vars(torch.Tensor).items() if inspect.isfunction(method)}


class Router(_modes.DropoutMode):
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

    @passes_to_compiler
    def run(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return run_under(self, function, args, kwargs)

    @runs_uncompiled
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not is_dynamo_compiling() and id(function) not in _WATCHED:  # nearly every call
            return function(*args, **kwargs)
        dropper = calls.find(function)
        if dropper is None:
            return self.pass_on(function, args, kwargs)
        is_wanted = dropper.drops(args, kwargs) or self.serves_without_dropout(dropper)
        if not (is_wanted and self.follows_into_backward()):
            return function(*args, **kwargs)
        return self.drop(dropper, args, kwargs)

    def serves_without_dropout(self, dropper: calls.Dropper) -> bool:
        is_attention = dropper.data.name == "query"
        return is_attention and role_of(self.module).serves_all_attention and self.module.training

    def pass_on(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """The compiler would have treated two kinds of function otherwise with no mode."""
        if not is_dynamo_compiling():
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if function is _PYTHON_METHODS.get(name):  # It cannot trace the insides of `unflatten`, say.
            return getattr(args[0], name)(*args[1:], **kwargs)
        if function is checkpoints.TRACED and self.follows_into_backward():  # Its body would see no mode.
            body = args[0]

            def routed(*inputs: Any, **options: Any) -> Any:
                return type(self)(self.module, True, self.choices).run(body, inputs, options)

            args = (routed, *args[1:])
        return function(*args, **kwargs)

    def drop(self, dropper: calls.Dropper, args: Args, kwargs: Kwargs) -> Any:
        if dropper.stand_in is None or dropper.obstacle(args, kwargs, kwargs.get("seed") is not None):
            return dropper.function(*args, **kwargs)
        if dropper.stand_in is calls.open_multi_head_attention:
            with self:
                return dropper.stand_in(*args, **kwargs)
        if dropper.data.name == "input":
            self.note_original(dropper.data.read(args, kwargs))
        return dropper.stand_in(*args, **kwargs)

    def note_original(self, data: Any) -> None:
        dropped_copies.note(data)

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
        from keepbit.torch._models import tracing

        if torch.is_grad_enabled() and not tracing.is_in_checkpoint():
            return True
        return torch.compiler.disable(self._follow_checkpoints)()

    def _follow_checkpoints(self) -> bool:
        if is_patched(self.module):
            lora.warn_of_unpatched_layer(self.module)
        return checkpoints.follow(self)
