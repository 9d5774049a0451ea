"""A stand-in for a model, on which to try things, and a watcher of what it does."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from keepbit.torch._arguments.tensors import is_dtensor
from keepbit.torch._patching.roles import stock_class
from keepbit.torch._private.modes import DispatchMode
from keepbit.torch._private.modules import buffers_of, children_of, own_parameters, set_buffers

_LEFT_BEHIND = ("forward", "_keepbit_around", "_compiled_call_impl", "_output_capturing_hooks_installed")


class MixesTokens(Exception):
    """Padding may reach the real tokens. The message says how."""


def _stand_in(tensor: Tensor | None, generator: torch.Generator) -> Tensor | None:
    if tensor is None or type(tensor) is not nn.Parameter or not tensor.is_floating_point():
        return tensor
    if tensor.any():
        return nn.Parameter(tensor.detach().clone() if tensor.is_inference() else tensor.detach(), False)
    # A branch whose weights start at zero would show nothing of what it does once it is trained.
    return nn.Parameter(torch.randn(tensor.shape, generator=generator).mul(0.1).to(tensor), False)


def twin_of(module: nn.Module, copies: dict[int, Any], generator: torch.Generator) -> Any:
    """In eval, unpatched and without hooks. It shares the weights, and has configs of its own."""
    if id(module) in copies:
        return copies[id(module)]
    if type(module).__module__.startswith("torch.distributed") or any(
        map(is_dtensor, module.parameters(False))
    ):
        raise RuntimeError("it is sharded; patch it before that")  # a trial would wait for the other ranks
    twin = copies[id(module)] = object.__new__(stock_class(module))
    nn.Module.__init__(twin)
    for name, value in vars(module).items():
        if name not in vars(twin) and name not in _LEFT_BEHIND:
            vars(twin)[name] = copy.deepcopy(value, copies) if isinstance(value, PreTrainedConfig) else value
    twin.training = False
    set_buffers(twin, buffers_of(module))
    for name, parameter in own_parameters(module).items():
        own_parameters(twin)[name] = _stand_in(parameter, generator)
    for name, child in children_of(module).items():
        children_of(twin)[name] = None if child is None else twin_of(child, copies, generator)
    return twin


class Watcher(DispatchMode):
    """Guards the shared weights, and sees what a short batch would not show in its numbers."""

    def __init__(self, model: nn.Module, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.shared = {_memory(each) for each in (*model.parameters(), *model.buffers())} - {0}
        self.lengths: set[int] = set()  # the sizes of axes along which the running layer's tokens may lie
        self.makes_positions = False  # as `arange(length)` and `table[:length]` do
        self.counts_tokens = False  # as an expert with a capacity does

    def watch(self, rows: int, length: int) -> None:
        self.lengths = {length, rows * length}

    def rest(self) -> None:
        self.lengths = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if first is not None and name.endswith("_") and _memory(first) in self.shared:
            raise RuntimeError("it writes to its weights")
        if first is not None and first.ndim > 2 and first.shape[0] == self.rows:
            if name == "convolution" and args[1].shape[2:].numel() > 1:
                raise MixesTokens("a convolution")
            if "fft" in name or "batch_norm" in name:
                raise MixesTokens("a Fourier transform" if "fft" in name else "a batch norm")
        result = operator(*args, **(kwargs or {}))
        if name in ("arange", "linspace", "slice") and self.lengths & set(result.shape):
            self.makes_positions |= first is None or not self.lengths & set(first.shape)
        if name == "cumsum" and result.ndim:
            self.counts_tokens |= result.shape[args[1]] in self.lengths
        return result


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if type(tensor) in (Tensor, nn.Parameter) else 0
