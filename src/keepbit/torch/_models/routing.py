"""Send the dropout calls of one module's `forward` to keepbit."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from keepbit.torch._models import calls, checkpoints, lora, mode_stack
from keepbit.torch._models.calls import Args, Kwargs

_WATCHED = frozenset(id(dropper.function) for dropper in calls.DROPPERS)
_PYTHON_METHODS = {name: method for name, method in vars(torch.Tensor).items() if inspect.isfunction(method)}


class Sampling:
    """What one `mc_dropout` block asks of a module."""

    def __init__(self, drawn: list[bool], needs_training: bool, draws_unseen: bool) -> None:
        self.drawn = drawn  # one flag for the whole block
        self.needs_training = needs_training  # its own flag must be on while it runs
        self.draws_unseen = draws_unseen  # it draws its masks by no function of `calls`

    def note_mask(self) -> None:
        if not self.drawn[0]:
            self.drawn[0] = True


class Owner(Protocol):
    module: nn.Module
    patched: bool
    sampling: Sampling | None


class Router(TorchFunctionMode):
    """The function mode of one call to one module.

    Only the innermost module's router is on PyTorch's stack. So an operator pays for one mode however deep
    it lies, and what serves a call never depends on who called the module, which a checkpoint changes.
    """

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.sampling = owner.sampling
        # Through `torch`, because the compiler skips a frame that has no tensor and does not name that.
        self.made_in_graph = torch.compiler.is_dynamo_compiling()
        self.entered_in_graph = False

    def has_ended(self) -> bool:
        return self.owner.sampling is not self.sampling or not (self.owner.patched or self.sampling)

    def run(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        module, sampling = self.owner.module, self.sampling
        if sampling is not None and sampling.draws_unseen:
            sampling.note_mask()
        if sampling is None or not sampling.needs_training or module.training:
            return run_under(self, function, args, kwargs)
        module.training = True
        try:
            return run_under(self, function, args, kwargs)
        finally:
            module.training = False

    def guard_checkpoints(self) -> None:
        """For a module that calls keepbit's operators itself, out of the mode's sight."""
        if not is_dynamo_compiling():
            checkpoints.guard(self)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not is_dynamo_compiling() and id(function) not in _WATCHED:  # nearly every call
            return function(*args, **kwargs)
        dropper = calls.find(function)
        if dropper is not None:
            return self._drop(dropper, args, kwargs)
        return self._trace(function, args, kwargs)

    def _trace(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Pass a call on under the compiler, which would have treated these two otherwise with no mode."""
        name = getattr(function, "__name__", "")
        if function is _PYTHON_METHODS.get(name):  # It cannot trace the insides of `unflatten`, say.
            return getattr(args[0], name)(*args[1:], **kwargs)
        if function is checkpoints.TRACED and self._follows_into_backward():  # Its body would see no mode.
            body, owner = args[0], self.owner
            args = (lambda *inputs, **options: Router(owner).run(body, inputs, options), *args[1:])
        return function(*args, **kwargs)

    def _drop(self, dropper: calls.Dropper, args: Args, kwargs: Kwargs) -> Any:
        function, asked = dropper.function, (args, kwargs)
        if self.sampling is not None and dropper.training is not None:
            args, kwargs = dropper.training.replace(args, kwargs, True)
        if not dropper.drops(args, kwargs) or not self._follows_into_backward():
            return function(*asked[0], **asked[1])
        if self.sampling is not None:
            self.sampling.note_mask()
        if dropper.stand_in is None or dropper.obstacle(args, kwargs):
            return function(*args, **kwargs)
        if dropper.stand_in is calls.open_multi_head_attention:
            with self:
                return dropper.stand_in(*args, **kwargs)
        return dropper.stand_in(*args, **kwargs)

    def _follows_into_backward(self) -> bool:
        """See to it that a checkpoint would route the call in hand again, or return False."""
        if not is_dynamo_compiling():
            return self._follow_checkpoints()
        if self.entered_in_graph:
            return True  # A checkpoint inside the graph is traced once, for both passes.
        # One between here and the graph's edge shows only at run time. If the module's graph is broken
        # already, break it again to look. A function compiled on its own may not be broken.
        return self.made_in_graph and torch.compiler.disable(self._follow_checkpoints)()

    def _follow_checkpoints(self) -> bool:
        if self.owner.patched:
            lora.warn_of_unpatched_layer(self.owner.module, SCOPE_CODE)
        return checkpoints.follow(self, SCOPE_CODE)


def current_router() -> Router | None:
    modes = mode_stack.innermost(Router)
    return modes[0] if modes and isinstance(modes[0], Router) else None


def run_under(router: Router | None, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Call `function` with `router` in place of the caller's, or with none."""
    outer = mode_stack.innermost(Router)
    inner = outer[1:] if router is None else [*outer[1:], router]
    if router is not None:
        # The compiler cannot break a graph inside `try`, so it traces either all of this function or none.
        router.entered_in_graph = is_dynamo_compiling()
    mode_stack.exchange(outer, inner)
    try:
        return function(*args, **kwargs)
    finally:
        mode_stack.exchange(inner, outer)


SCOPE_CODE = run_under.__code__  # marks, in the Python stack, where the innermost router began
