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

from keepbit.torch._internals import may_run_again
from keepbit.torch._models.frames import callers, callers_in_scope

TRACED = tag_activation_checkpoint  # what the compiler calls in the place of `checkpoint`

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
                "a checkpoint's recomputation cannot repeat its dropout, because an mc_dropout block began "
                "or ended, or unpatch was called, after the forward pass; call backward first"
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
    """None too if this PyTorch keeps the function elsewhere than keepbit knows."""
    if frame.f_globals is not _CHECKPOINT_GLOBALS:
        return None
    if _autograd_function_of(frame.f_code):
        found = _Checkpoint(frame.f_locals.get("ctx"), "run_function")
    else:
        suspended = getattr(frame.f_locals.get("gen"), "gi_frame", None)
        found = _Checkpoint(suspended and suspended.f_locals.get("new_frame"), "recompute_fn")
    return found if hasattr(*found) else None


def _starts_a_checkpoint(frame: FrameType) -> bool:
    """By the public function's name, or by the generator that brackets the non-reentrant kind."""
    return frame.f_globals is _CHECKPOINT_GLOBALS and (
        frame.f_code.co_name == "checkpoint" or any(map(inspect.isgenerator, frame.f_locals.values()))
    )


def _in_innermost_scope() -> tuple[list[_Checkpoint], str]:
    """The checkpoints that run inside the innermost scope, or else why one of them cannot be followed."""
    found: list[_Checkpoint] = []
    is_accounted_for = False  # a checkpoint's function is kept in its own frame, or in one further in
    for frame in callers_in_scope():
        if checkpoint := _checkpoint_in(frame):
            found.append(checkpoint)
            is_accounted_for = frame.f_code.co_name != "checkpoint"
        elif name := _autograd_function_of(frame.f_code):
            return [], f"it is inside the autograd function {name}, which may run it again in backward"
        elif _starts_a_checkpoint(frame):
            if not is_accounted_for:
                return (
                    [],
                    f"it is inside a checkpoint that keepbit cannot follow on PyTorch {torch.__version__}",
                )
            is_accounted_for = False
    return found, ""


def obstacle() -> str:
    """Why the call in hand could not be routed again in backward; empty if it can."""
    return _in_innermost_scope()[1]


def is_any_running() -> bool:
    """Inside the innermost scope."""
    return any(_in_innermost_scope())


def guard(scope: Scope) -> None:
    """Have every running checkpoint refuse to run again once `scope` has ended."""
    for running in filter(None, map(_checkpoint_in, callers())):
        running.replay().inside.append(scope)


def follow(scope: Scope) -> bool:
    """Have every running checkpoint repeat the call in hand within `scope`, or return False.

    Other libraries' checkpoints are autograd functions that keep their function where they please.
    """
    if not may_run_again():
        return True
    inner, reason = _in_innermost_scope()
    if reason:
        return False
    for running in inner:
        running.replay().around = scope
    guard(scope)
    return True
