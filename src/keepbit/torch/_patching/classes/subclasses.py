"""The subclass that a module has while it is patched or sampled.

Its `forward` takes the module from the call, so every copy computes with its own weights. In all else it
stands for the stock class, because tools look modules up by class, derive from it and swap it.
"""

import abc
import copyreg
import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from keepbit.torch._patching import watches
from keepbit.torch._patching.classes import entries
from keepbit.torch._patching.roles import Role, has_forward, may_drop, role_of
from keepbit.torch._patching.routing import lora
from keepbit.torch._patching.sampling import flag, traits
from keepbit.torch._private import stack
from keepbit.torch._private.compiler import is_fx_symbolic_tracing
from keepbit.torch._private.modules import DropoutLayer

ROLE_LOCK = threading.RLock()

_set_class = vars(object)["__class__"].__set__
_CLASS_DETAILS = ("__module__", "__doc__", "__firstlineno__")


def _stock(kind: Any) -> Any:
    return vars(kind)["_keepbit_role"].stock if isinstance(kind, _StandsForStock) else kind


class _StandsForStock(abc.ABCMeta):
    """A class that equals its stock class, and hands it whatever a tool does to the class."""

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> Any:
        """A tool's own subclass derives from the stock class, so ours is always the last one added."""
        return type(name, tuple(map(_stock, bases)), namespace, **options)

    def mro(cls) -> list[type]:
        """As a base, `_Served` would give the class another layout, which no module could then take on."""
        return [cls, _Served, *super().mro()[1:]]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _stock(cls)(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _stock(cls))

    def __eq__(cls, other: object) -> bool:
        # The compiler's `super` searches `__mro__`, and must not stop at the subclass for the stock class.
        return cls is other if stack.is_asked_by_compiled_super() else _stock(cls) is _stock(other)

    def __hash__(cls) -> int:
        return hash(_stock(cls))

    @property
    def __bases__(cls) -> tuple[type, ...]:  # type: ignore[override]
        return _stock(cls).__bases__

    @property
    def forward(cls) -> Any:
        stock = _stock(cls).forward
        # fx rewrites the code of the `forward` that it traces, which suits only the stock one.
        if "forward" not in vars(cls) or is_fx_symbolic_tracing() or stack.is_asked_by_tracer():
            return stock
        # Hugging Face's wrapper checkpoints only if it finds that it is the class's `forward` itself.
        return stock if stack.is_asked_by(stock) else vars(cls)["forward"].__wrapped__

    def __setattr__(cls, name: str, value: Any) -> None:
        if name in ("_abc_impl", "__abstractmethods__"):  # set as the class is made
            return super().__setattr__(name, value)
        entries.replace_method(_stock(cls), name, vars(cls).get(name), value)

    def __delattr__(cls, name: str) -> None:
        delattr(_stock(cls), name)


@functools.cache
def _metaclass(stock_metaclass: type) -> type:
    bases = (_StandsForStock,) if stock_metaclass is type else (_StandsForStock, stock_metaclass)
    metaclass = type(_StandsForStock.__name__, bases, {})
    copyreg.pickle(metaclass, lambda kind: (operator.getitem, ([_stock(kind)], 0)))
    return metaclass


class _Served:
    """Keeps a module's role through copies and changes of class."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """The stock class's own may fill a registry, or need arguments."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        stock = _stock(cls)
        return _with_role_of(cls, stock.__new__(stock, *args, **kwargs))

    def _change_class(self: Any, kind: type) -> None:
        change_role(self, stock=_stock(kind))

    __class__ = property(type, _change_class)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        role = role_of(self)
        make, arguments, *rest = role.stock.__reduce_ex__(self, max(protocol, 2))
        arguments = tuple(map(_stock, arguments))
        if rest and isinstance(rest[0], dict):
            rest[0] = watches.without_sampling(rest[0])
            if not role.patched and "forward" in rest[0]:
                rest[0]["forward"] = entries.without_cover(rest[0]["forward"])
        if not role.patched:
            return make, arguments, *rest
        return _restore_patched, (make, arguments, role.serves_all_attention), *rest


def _restore_patched(
    make: Callable[..., nn.Module], arguments: tuple[Any, ...], serves_all_attention: bool = False
) -> nn.Module:
    """A patched module, from what the stock one would have pickled."""
    module = make(*arguments)
    change_role(module, patched=True, serves_all_attention=serves_all_attention)
    return module


_restore_patched.__module__ = "keepbit.torch"  # Pickles name it, so it must keep its name and meaning.


def _with_role_of(kind: Any, module: Any) -> Any:
    change_role(module, **kind._keepbit_role.settings())
    return module


def _keeping_patch(copy: Callable[..., Any]) -> Callable[..., Any]:
    """For a class that makes its copies itself."""

    @functools.wraps(copy)
    def patched_copy(self: nn.Module, *args: Any) -> Any:
        twin = copy(self, *args)
        if twin is not self and isinstance(twin, nn.Module):
            twin.__dict__ = watches.without_sampling(vars(twin))
            change_role(twin, **role_of(self).settings() | {"sampled": False})
        return twin

    return patched_copy


def _recompile(self: fx.GraphModule) -> Any:
    """A `GraphModule` writes its class's `forward` and `__call__` anew."""
    with ROLE_LOCK:
        role = role_of(self)
        _set_class(self, role.stock)
        try:
            return self.recompile()
        finally:
            change_role(self, **role.settings())


class _Qconfig:
    """Unpatches a layer of which quantisation is about to ask `type(layer) is`. A parent still serves it."""

    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        if module is None or "qconfig" not in vars(module):
            raise AttributeError("qconfig")
        return vars(module)["qconfig"]

    def __set__(self, module: nn.Module, qconfig: Any) -> None:
        vars(module)["qconfig"] = qconfig
        if qconfig is not None:
            change_role(module, patched=False)

    def __delete__(self, module: nn.Module) -> None:
        del vars(module)["qconfig"]


@functools.lru_cache(maxsize=1024)  # bounded, since some tools make a class for each module
def _subclass(role: Role, forward: Any) -> type:
    """`forward` is the stock class's present one, whose signature the subclass shows."""
    stock = role.stock
    namespace = {name: vars(stock)[name] for name in _CLASS_DETAILS if name in vars(stock)}
    namespace |= {"__qualname__": stock.__qualname__, "__slots__": (), "_keepbit_role": role}
    if has_forward(stock):
        namespace["forward"] = entries.for_method(stock, "forward")
    if role.sampled:
        namespace |= {name: entries.for_method(stock, name) for name in traits.of_class(stock).methods}
        shown = {"training": flag.TRAINING, "_keepbit_attributes": flag.ATTRIBUTES} | (
            {"p": flag.RATE} if issubclass(stock, DropoutLayer) else {}
        )
        namespace |= {name: view for name, view in shown.items() if not hasattr(stock, name)}
    for name in ("__copy__", "__deepcopy__"):
        if hasattr(stock, name):
            namespace[name] = _keeping_patch(getattr(stock, name))
    if issubclass(stock, fx.GraphModule):
        namespace["recompile"] = _recompile
    if stock in (nn.Dropout, nn.MultiheadAttention):
        namespace["qconfig"] = _Qconfig()
    # Past the stock metaclass, which may keep a registry too.
    metaclass: Any = type(stock)
    return abc.ABCMeta.__new__(_metaclass(metaclass), stock.__name__, (stock,), namespace)


def change_role(module: nn.Module, **changes: Any) -> None:
    """Give the module the class for its role with `changes`, which is the stock one if no role is left."""
    with ROLE_LOCK:
        role = role_of(module)._replace(**changes)
        role = role._replace(patched=role.patched and may_drop(role.stock))
        role = role._replace(serves_all_attention=role.serves_all_attention and role.patched)
        is_served = role.patched or role.sampled
        if role.patched:
            lora.study(role.stock)
        kind = _subclass(role, role.stock.forward) if is_served else role.stock
        if kind is not type(module):
            _set_class(module, kind)
        attributes = vars(module)
        if "forward" in attributes:
            own = attributes["forward"]
            attributes["forward"] = entries.covered(module, own) if is_served else entries.without_cover(own)
