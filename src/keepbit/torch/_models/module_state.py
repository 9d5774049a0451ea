"""What `nn.Module` keeps under private names. A test fails when one moves."""

from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

PRE_HOOKS = "_forward_pre_hooks"


def children_of(module: nn.Module) -> dict[str, Any]:
    """By name. `nn.Module`'s own lookup takes ten times as long."""
    return module._modules


def is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    )


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """A copy of the module's own table, with the buffers that are None."""
    return dict(module._buffers.items())


def set_buffers(module: nn.Module, buffers: dict[str, Any]) -> None:
    """Item by item, which is all that TorchScript's table of buffers allows."""
    for name in set(module._buffers.keys()) - set(buffers):
        del module._buffers[name]
    for name, buffer in buffers.items():
        module._buffers[name] = buffer
