"""What `nn.Module` keeps under private names."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

PRE_HOOKS = "_forward_pre_hooks"
DropoutLayer = nn.modules.dropout._DropoutNd


def children_of(module: nn.Module) -> dict[str, Any]:
    """By name. `nn.Module`'s own lookup takes ten times as long."""
    return module._modules


def any_is_hooked(modules: Iterable[nn.Module]) -> bool:
    """Whether a call to one of them runs more than its class's `forward`."""
    for module in modules:
        own = module.__dict__
        if (
            "forward" in own
            or own["_forward_pre_hooks"]
            or own["_forward_hooks"]
            or own["_backward_pre_hooks"]
            or own["_backward_hooks"]
        ):
            return True
    return bool(
        every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    )


def hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The tables themselves: before and after forward, and before and after backward."""
    own = module.__dict__
    return own[PRE_HOOKS], own["_forward_hooks"], own["_backward_pre_hooks"], own["_backward_hooks"]


def global_forward_hooks() -> list[Any]:
    """Those that run round every module's `forward`."""
    return [*every_module._global_forward_pre_hooks.values(), *every_module._global_forward_hooks.values()]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table itself, with the parameters that are None."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """A copy of the module's own table, with the buffers that are None."""
    return dict(module._buffers.items())


def set_buffers(module: nn.Module, buffers: dict[str, Any]) -> None:
    """Item by item, which is all that TorchScript's table of buffers allows."""
    for name in set(module._buffers.keys()) - set(buffers):
        del module._buffers[name]
    for name, buffer in buffers.items():
        module._buffers[name] = buffer
