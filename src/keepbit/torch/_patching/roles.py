"""What keepbit is doing with a module: its class says whether it is patched, and whether it is sampled."""

import inspect
from typing import Any, NamedTuple, TypeVar

from torch import nn

from keepbit.torch._patching.code import allows_subclass
from keepbit.torch._private.modules import DropoutLayer

Model = TypeVar("Model", bound=nn.Module)

_CONTAINERS = ("torch.nn.modules.container", "torch.nn.modules.transformer")
_CLASSES_THAT_DROP = (DropoutLayer, nn.MultiheadAttention)


class Role(NamedTuple):
    stock: Any  # the class that the module has without keepbit
    patched: bool = False
    sampled: bool = False
    serves_all_attention: bool = False  # `patch(attention="always")`

    def settings(self) -> dict[str, Any]:
        """What a copy of the module takes on."""
        return {name: value for name, value in self._asdict().items() if name != "stock"}


def role_of(module: nn.Module) -> Role:
    kind = type(module)
    return getattr(kind, "_keepbit_role", None) or Role(kind)


def stock_class(module: nn.Module) -> Any:
    return role_of(module).stock


def is_patched(module: nn.Module) -> bool:
    return role_of(module).patched


def has_own_forward(module: nn.Module) -> bool:
    """Whether a call runs the class's `forward`, and no other that was set on the module."""
    return "forward" not in module.__dict__


def descends_from(kind: type, name: str) -> bool:
    """For a class that some releases of PyTorch lack, or that is slow to import."""
    return any(base.__name__ == name for base in kind.__mro__)


def has_forward(kind: type) -> bool:
    """In Python: TorchScript has none, and nor has a `ModuleList`."""
    forward = inspect.getattr_static(kind, "forward")
    return (
        inspect.isfunction(forward)
        and forward is not nn.Module.forward
        and not descends_from(kind, "ScriptModule")
    )


def may_drop(kind: Any) -> bool:
    """Whether the class's `forward` may call a dropout that `patch` serves."""
    if not (has_forward(kind) and allows_subclass(kind)):
        return False
    home = kind.forward.__module__ or ""
    # Quantisation tells its own layers apart by their exact class.
    if kind.__module__.startswith("torch.ao."):
        return issubclass(kind, _CLASSES_THAT_DROP)
    if home.startswith("torch.nn.modules."):
        return home in _CONTAINERS or issubclass(kind, _CLASSES_THAT_DROP)
    return True


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
