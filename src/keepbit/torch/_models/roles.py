"""What keepbit is doing with a module: its class says whether it is patched, and whether it is sampled."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

_CONTAINERS = ("torch.nn.modules.container", "torch.nn.modules.transformer")
_CLASSES_THAT_DROP = ("_DropoutNd", "MultiheadAttention")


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


def descends_from(kind: type, *names: str) -> bool:
    return any(base.__name__ in names for base in kind.__mro__)


def own_methods(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """With the getters of properties, without decorators, and without what is inherited from PyTorch."""
    for base in kind.__mro__:
        for name, member in () if base.__module__.startswith("torch.") else vars(base).items():
            member = member.fget if isinstance(member, property) else member
            if inspect.isfunction(member) and inspect.isfunction(method := inspect.unwrap(member)):
                yield name, method


@functools.lru_cache(maxsize=1024)
def allows_subclass(kind: type) -> bool:
    """`super(type(self), self)` and `super(self.__class__, self)` recurse for ever in a subclass."""
    for name, method in own_methods(kind):
        if name != "__init__" and "super" in method.__code__.co_names:
            loads = [each.argval for each in dis.get_instructions(method) if each.opname.startswith("LOAD")]
            after_super = (loads[at + 1 : at + 3] for at, load in enumerate(loads) if load == "super")
            if any(pair[:1] == ["type"] or pair[1:] == ["__class__"] for pair in after_super):
                return False
    return True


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
        return descends_from(kind, *_CLASSES_THAT_DROP)
    if home.startswith("torch.nn.modules."):
        return home in _CONTAINERS or descends_from(kind, *_CLASSES_THAT_DROP)
    return True


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
