"""A `with` block that is undone wherever Ctrl-C strikes."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from keepbit.torch._private.stack import end_abandoned_contexts


class _GuardedExit:
    """Python may raise an interrupt before `__exit__` has run a line.

    So the `with` statement gets a callable that it alone holds. If it lets go of that before the steps have
    all run, they run then.
    """

    def __get__(self, block: Any, kind: Any) -> Any:
        if block is None:
            return kind.leave
        leave = functools.partial(block.leave)
        if not block.is_open:
            block.guard = weakref.ref(leave, lambda _: block.is_open and block.undo())
        return leave


class Undoing:
    """Runs `steps` at the end. It may run one twice, or when there is nothing for it to undo yet."""

    def __init__(self, *steps: Callable[[], Any]) -> None:
        self.steps, self.is_open = list(steps), False

    def __enter__(self) -> Any:
        self.is_open = True

    def undo(self) -> None:
        for step in self.steps:
            step()
        self.is_open, self.guard = False, None

    def leave(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            end_abandoned_contexts(error)
        self.undo()

    __exit__: Any = _GuardedExit()
