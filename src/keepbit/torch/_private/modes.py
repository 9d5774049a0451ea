"""This thread's stacks of function modes and of dispatch modes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch

from keepbit.torch._private.compiler import runs_uncompiled

DispatchMode = _python_dispatch.TorchDispatchMode

count_modes = torch._C._len_torch_function_stack
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
has_function_modes = torch._C._is_torch_function_mode_enabled
mode_at = torch._C._get_function_stack_at
push_dispatch_mode = torch._C._push_on_torch_dispatch_stack
without_function_modes = torch._C.DisableTorchFunction


@runs_uncompiled
def exchange(old: Sequence[Any], new: Sequence[Any]) -> None:
    """Replace `old`, which is the top of the stack of function modes, by `new`."""
    for _ in old:
        torch._C._pop_torch_function_stack()
    for mode in new:
        torch._C._push_on_torch_function_stack(mode)


@runs_uncompiled
def reset(depth: int, modes: list[Any]) -> None:
    """Leave just these function modes above `depth`, whatever is there now."""
    present = [mode_at(place) for place in range(depth, count_modes())]
    if len(present) != len(modes) or any(a is not b for a, b in zip(present, modes, strict=True)):
        exchange(present, modes)


def restorer() -> Callable[[], None]:
    """Takes away the modes of either kind that are entered later."""
    modes, depth = list(map(mode_at, range(count_modes()))), torch._C._len_torch_dispatch_stack()

    def restore() -> None:
        reset(0, modes)
        while torch._C._len_torch_dispatch_stack() > depth:
            torch._C._pop_torch_dispatch_stack(None)

    return restore
