"""The function modes that see keepbit's own calls: those that may change one, and `coverage`'s."""

from typing import Any, Literal

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from keepbit.torch._private.compiler import runs_uncompiled
from keepbit.torch._private.modes import count_modes as count_modes
from keepbit.torch._private.modes import mode_at

Server = Literal["keepbit", "torch"]


class Listener(TorchFunctionMode):
    """Is told of keepbit's calls by the three functions of these names."""

    announce: Any
    note_call: Any
    report: Any


@runs_uncompiled
def _tell(event: str, *details: Any) -> None:
    for depth in range(0 if torch.compiler.is_dynamo_compiling() else count_modes()):
        if isinstance(mode := mode_at(depth), Listener):
            getattr(mode, event)(*details)


@runs_uncompiled
def announce(op: str) -> None:
    """The next call of an operator that may drop, keepbit's or PyTorch's, does the work of `op`."""
    if count_modes():
        _tell("announce", op)


@runs_uncompiled
def note_call(op: str, data: Any, p: Any) -> None:
    """An operator is about to drop `data`, or its scores, with chance `p`."""
    _tell("note_call", op, data, p)


@runs_uncompiled
def report(module: nn.Module, op: str, p: float, served_by: Server, reason: str) -> None:
    """Add a row to `coverage`, or give its reason to the dropout that the module has just run at this `p`."""
    if count_modes():
        _tell("report", module, op, p, served_by, reason)


class DropoutMode(TorchFunctionMode):
    """A mode that sees keepbit's operators too, though they are no functions of PyTorch's."""

    adjust: Any  # takes what `adjusted` does, and gives its answer


@runs_uncompiled
def from_innermost() -> list[Any]:
    """The innermost `DropoutMode` and every mode entered after it; empty if there is none."""
    modes: list[Any] = []
    for depth in range(count_modes() - 1, -1, -1):
        modes.insert(0, mode_at(depth))
        if isinstance(modes[0], DropoutMode):
            return modes
    return []


@runs_uncompiled
def adjusted(op: str, data: Any, p: Any, training: Any, seed: Any) -> tuple[Any, Any, Any]:
    """The `p`, `training` and `seed` with which the operator is to run."""
    if modes := from_innermost():
        p, training, seed = modes[0].adjust(op, data, p, training, seed)
    note_call(op, data, p if training else 0.0)
    return p, training, seed
