"""PyTorch's stack of function modes, for which it has no public names."""

from collections.abc import Sequence

import torch
from torch.overrides import TorchFunctionMode


def innermost(kind: type[TorchFunctionMode]) -> list[TorchFunctionMode]:
    """The innermost mode of `kind` and every mode entered after it; empty if there is none."""
    modes: list[TorchFunctionMode] = []
    for depth in range(torch._C._len_torch_function_stack() - 1, -1, -1):
        modes.insert(0, torch._C._get_function_stack_at(depth))
        if isinstance(modes[0], kind):
            return modes
    return []


def exchange(old: Sequence[TorchFunctionMode], new: Sequence[TorchFunctionMode]) -> None:
    """Replace `old`, which is the top of the stack, by `new`."""
    for _ in old:
        torch._C._pop_torch_function_stack()
    for mode in new:
        torch._C._push_on_torch_function_stack(mode)
