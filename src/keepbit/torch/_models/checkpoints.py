"""Make a checkpoint's second run of its function drop exactly as the first did.

The second run happens in backward, after every `forward` has returned. A patched module inside the function
routes its own calls again, but nothing would route a bare `F.dropout`: it would draw PyTorch's mask, and
the gradient would belong to another mask than the output. So each call that keepbit is about to serve
looks up the Python stack for checkpoints, and wraps the function that each will run again.

Everything that keepbit knows of `torch.utils.checkpoint`'s insides is in this file.
"""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

import torch.utils.checkpoint
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.autograd import Function

from keepbit.torch._models.frames import callers

TRACED = tag_activation_checkpoint  # what the compiler calls in the place of `checkpoint`

_REENTRANT = torch.utils.checkpoint.CheckpointFunction.forward.__code__
_CHECKPOINT_GLOBALS = vars(torch.utils.checkpoint)


class Scope(Protocol):
    """One module's way of routing calls."""

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def has_ended(self) -> bool: ...


class _Replay:
    """Stands in for the function that a checkpoint runs again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.around: Scope | None = None  # of the module that made the checkpoint
        self.inside: list[Scope] = []  # of the modules that the function called

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(scope.has_ended() for scope in self.inside):
            raise RuntimeError(
                "a checkpoint cannot repeat its dropout, because mc_dropout ended or unpatch was called "
                "after the forward pass; call backward first"
            )
        if self.around is None:
            return self.function(*args, **kwargs)
        return self.around.run(self.function, args, kwargs)


class _Checkpoint(NamedTuple):
    """Where a running checkpoint keeps the function that it will run again."""

    holder: Any
    attribute: str

    def replay(self) -> _Replay:
        function = getattr(self.holder, self.attribute)
        if not isinstance(function, _Replay):
            function = _Replay(function)
            setattr(self.holder, self.attribute, function)
        return function


@functools.lru_cache(maxsize=4096)
def _autograd_function_of(code: CodeType) -> str:
    """The name of the autograd function whose `forward` this is, or empty. `apply` may leave no frame."""
    kinds = Function.__subclasses__()
    for kind in kinds:
        if getattr(inspect.unwrap(kind.forward), "__code__", None) == code:
            return kind.__name__
        kinds.extend(kind.__subclasses__())
    return ""


def _checkpoint_in(frame: FrameType) -> _Checkpoint | None:
    if frame.f_code is _REENTRANT:
        return _Checkpoint(frame.f_locals["ctx"], "run_function")
    if frame.f_globals is _CHECKPOINT_GLOBALS and (generator := frame.f_locals.get("gen")):
        return _Checkpoint(generator.gi_frame.f_locals["new_frame"], "recompute_fn")
    return None


def _in_innermost_scope(scope_code: CodeType) -> tuple[list[_Checkpoint], str]:
    """The checkpoints that run there, or else the name of another autograd function that does."""
    found: list[_Checkpoint] = []
    for frame in callers():
        if frame.f_code is scope_code:
            break
        if checkpoint := _checkpoint_in(frame):
            found.append(checkpoint)
        elif stranger := _autograd_function_of(frame.f_code):
            return [], stranger
    return found, ""


def obstacle(scope_code: CodeType) -> str:
    """Why the call in hand could not be routed again in backward; empty if it can."""
    stranger = _in_innermost_scope(scope_code)[1]
    return stranger and f"it is inside the autograd function {stranger}, which may run it again in backward"


def guard(scope: Scope) -> None:
    """Have every running checkpoint refuse to run again once `scope` has ended."""
    # The non-reentrant kind notices by itself, and the other turns grad off: plain training skips the walk.
    if not torch.is_grad_enabled():
        for running in filter(None, map(_checkpoint_in, callers())):
            running.replay().inside.append(scope)


def follow(scope: Scope, scope_code: CodeType) -> bool:
    """Have every running checkpoint repeat the call in hand within `scope`, or return False.

    Other libraries' checkpoints are autograd functions that keep their function where they please.
    """
    inner, stranger = _in_innermost_scope(scope_code)
    if stranger:
        return False
    for running in inner:
        running.replay().around = scope
        running.replay().inside.append(scope)
    guard(scope)
    return True
