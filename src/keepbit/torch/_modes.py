"""PyTorch's stack of function modes, and the kind of mode that may change keepbit's own calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from keepbit.torch._internals import Function, runs_uncompiled

count_modes = torch._C._len_torch_function_stack
DROPPING_CODES: set[int] = set()  # by id, since hashing the code itself would be slow


def drops(function: Function) -> Function:
    """Declares a public function that draws a mask, so that `coverage` lists its calls."""
    DROPPING_CODES.add(id(function.__code__))
    return function


class DropoutMode(TorchFunctionMode):
    """A mode that sees keepbit's operators too, though they are no functions of PyTorch's."""

    def adjust(self, data: Any, p: Any, training: Any, seed: Any) -> tuple[Any, Any, Any]:
        """The `p`, `training` and `seed` with which an operator is to run."""
        return p, training, seed

    def note_original(self, data: Any) -> None:
        """A dropped copy of `data` is about to be made."""


@runs_uncompiled
def from_innermost() -> list[Any]:
    """The innermost `DropoutMode` and every mode entered after it; empty if there is none."""
    modes: list[Any] = []
    for depth in range(count_modes() - 1, -1, -1):
        modes.insert(0, torch._C._get_function_stack_at(depth))
        if isinstance(modes[0], DropoutMode):
            return modes
    return []


@runs_uncompiled
def exchange(old: Sequence[TorchFunctionMode], new: Sequence[TorchFunctionMode]) -> None:
    """Replace `old`, which is the top of the stack, by `new`."""
    for _ in old:
        torch._C._pop_torch_function_stack()
    for mode in new:
        torch._C._push_on_torch_function_stack(mode)


@runs_uncompiled
def adjusted(data: Any, p: Any, training: Any, seed: Any, copies: bool = False) -> tuple[Any, Any, Any]:
    modes = from_innermost()
    if modes and copies:
        modes[0].note_original(data)
    return modes[0].adjust(data, p, training, seed) if modes else (p, training, seed)
