"""What only Python's stack shows: the running checkpoints and modules, and who asks for an attribute."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Iterator
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

import torch.utils.checkpoint
from torch import fx
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

Place = tuple[Any, str]  # the object and attribute in which a checkpoint keeps the function to run again

_CHECKPOINT_GLOBALS = vars(torch.utils.checkpoint)


def _callers() -> Iterator[FrameType]:
    """From the inside out."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _first_argument(frame: FrameType) -> Any:
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def running_objects(but_in: dict[str, Any]) -> Iterator[Any]:
    """Each running method's `self`, from the inside out, but for methods with those globals."""
    # In Python 3.12, a frame that reads its own locals makes a cycle, which holds its callers' tensors.
    return (_first_argument(frame) for frame in _callers() if frame.f_globals is not but_in)


def is_asked_by(function: Any) -> bool:
    """Whether `function` called the caller."""
    return getattr(function, "__code__", None) is sys._getframe(2).f_code


def is_asked_by_tracer() -> bool:
    """Whether a method of an fx tracer called the caller."""
    frame = sys._getframe(2)
    return "trace" in frame.f_code.co_name and isinstance(_first_argument(frame), fx.Tracer)


def is_asked_by_compiled_super() -> bool:
    """Whether Dynamo called the caller, to work out what `super()` finds."""
    return not is_dynamo_compiling() and sys._getframe(2).f_code.co_qualname.startswith("SuperVariable.")


def end_abandoned_contexts(error: BaseException) -> None:
    """End each `contextmanager` that `error` struck on its way in or out, which would end only when freed.

    PyTorch takes a mode off its stack in one, which would then put the mode back long after its time.
    """
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals is vars(contextlib):
            generator = getattr(_first_argument(frame), "gen", None)
            if inspect.isgenerator(generator) and generator.gi_suspended:
                generator.close()


@functools.lru_cache(maxsize=4096)
def _autograd_function_of(code: CodeType) -> str:
    """The name of the autograd function whose `forward` this is, or empty. `apply` may leave no frame."""
    kinds = Function.__subclasses__()
    for kind in kinds:
        if getattr(inspect.unwrap(kind.forward), "__code__", None) == code:
            return kind.__name__
        kinds.extend(kind.__subclasses__())
    return ""


def _checkpoint_in(frame: FrameType) -> Place | None:
    """None too if this PyTorch keeps the function elsewhere than keepbit knows."""
    if frame.f_globals is not _CHECKPOINT_GLOBALS:
        return None
    if _autograd_function_of(frame.f_code):
        found = frame.f_locals.get("ctx"), "run_function"
    else:
        suspended = getattr(frame.f_locals.get("gen"), "gi_frame", None)
        found = suspended and suspended.f_locals.get("new_frame"), "recompute_fn"
    return found if hasattr(*found) else None


def _starts_a_checkpoint(frame: FrameType) -> bool:
    """By the public function's name, or by the generator that brackets the non-reentrant kind."""
    return frame.f_globals is _CHECKPOINT_GLOBALS and (
        frame.f_code.co_name == "checkpoint" or any(map(inspect.isgenerator, frame.f_locals.values()))
    )


def function_run_again() -> Any:
    """That of the reentrant checkpoint whose backward is running it now, or None."""
    for frame in _callers():
        # The other kind runs its function again as a tensor is unpacked, perhaps for this kind's backward.
        if frame.f_globals is _CHECKPOINT_GLOBALS and frame.f_code.co_name in ("backward", "unpack_hook"):
            return getattr(frame.f_locals.get("ctx"), "run_function", None)
    return None


def all_checkpoints() -> Iterator[Place]:
    return filter(None, map(_checkpoint_in, _callers()))


def checkpoints_inside(function: Any) -> tuple[list[Place], str]:
    """Those that began in the innermost call of `function`, or else why one of them cannot be followed."""
    found: list[Place] = []
    is_accounted_for = False  # a checkpoint's function is kept in its own frame, or in one further in
    for frame in takewhile(lambda frame: frame.f_code is not function.__code__, _callers()):
        if checkpoint := _checkpoint_in(frame):
            found.append(checkpoint)
            is_accounted_for = frame.f_code.co_name != "checkpoint"
        elif name := _autograd_function_of(frame.f_code):
            return [], f"it is inside the autograd function {name}, which may run it again in backward"
        elif _starts_a_checkpoint(frame):
            if not is_accounted_for:
                return [], f"keepbit cannot follow its checkpoint on PyTorch {torch.__version__}"
            is_accounted_for = False
    return found, ""
