"""Where a call enters keepbit: a subclass's methods, and covers for a `forward` set on the module."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from keepbit.torch._patching.classes.serving import serve
from keepbit.torch._private.compiler import COMPILER_MARKS, passes_to_compiler, with_globals

# Other libraries' wrappers take this mark on from what they wrap, with the rest of its `__dict__`.
_MARK = "_keepbit_entry"
_METHOD = "_keepbit_method"


class _Attributes(dict[str, Any]):
    """An entry's `__dict__`. Its signature has `self`, which a wrapper of the bound method must not copy."""

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if name != "__signature__")

    def keys(self) -> Any:
        return list(self)


def _method_getter(method: Any, name: str) -> Callable[[Any, str], Any]:
    """`getattr`, unless the method asks if it is `type(self)`'s own, as Hugging Face's checkpointing does.

    The subclass itself answers yes to such a caller, but cannot under the compiler. So the method is given a
    twin, in which `type` finds the stock class.
    """
    code = getattr(method, "__code__", None)
    if code is None or code.co_name not in code.co_freevars or not {"type", name} <= set(code.co_names):
        return getattr
    twin = with_globals(method, type=_stock_type)

    def get(stock: Any, name: str) -> Any:
        found = getattr(stock, name)
        return twin if found is method and torch.compiler.is_dynamo_compiling() else found

    return passes_to_compiler(get)


def _stock_type(value: Any) -> type:
    role = getattr(type(value), "_keepbit_role", None)
    return type(value) if role is None else role.stock


def _disguised(stock: type, name: str, original: Any) -> Any:
    """An entry with the original's file, line and globals, and a code object of its own.

    The compiler goes by those to skip a function, to count its recompiles and to choose dynamic sizes. So it
    treats the entry as it would the original.
    """
    # Its globals are not this file's.
    get, run, traced = _method_getter(getattr(stock, name), name), serve, torch.compiler.is_dynamo_compiling
    # On one line, for which a traceback shows the original's `def`.
    entry = lambda self, /, *a, **kw: run(self, name, get(stock, name), (self,), a, kw, traced())  # noqa: E731
    source = original.__code__
    code = entry.__code__.replace(
        co_filename=source.co_filename,
        co_firstlineno=source.co_firstlineno,
        co_name=name,
        co_qualname=source.co_qualname,
    )
    return FunctionType(code, original.__globals__, name, None, entry.__closure__)


def _entry(stock: type, name: str) -> Any:
    method = getattr(stock, name)
    original = inspect.unwrap(method)
    entry = _disguised(stock, name, original if inspect.isfunction(original) else method)
    functools.update_wrapper(entry, method, updated=())
    own = {
        key: value
        for key, value in vars(method).items()
        if not key.startswith((COMPILER_MARKS, "__wrapped__"))
    }
    entry.__dict__ = _Attributes(
        own | {_MARK: True, _METHOD: method, "__signature__": inspect.signature(method)}
    )
    return entry


def for_method(stock: type, name: str) -> Callable[..., Any]:
    """What a subclass has in the place of a stock method.

    Accelerate undoes its own wrapper by binding the end of the `__wrapped__` chain, so that is an entry too.
    """
    entry = _entry(stock, name)
    entry.__wrapped__ = _entry(stock, name)
    return entry


def _is_entry(value: Any) -> bool:
    return inspect.isfunction(value) and type(vars(value)) is _Attributes


def replace_method(stock: type, name: str, entry: Any, value: Any) -> None:
    """Set the stock class's attribute, as a tool asked of the subclass, whose own is `entry`."""
    if not _is_entry(entry):
        return setattr(stock, name, value)
    # The new method may call the inner entry, which a tool gets from the class, and so the old method.
    inner, replaced = entry.__wrapped__, vars(entry).setdefault("_keepbit_replaced", [])
    cells = dict(zip(inner.__code__.co_freevars, inner.__closure__, strict=True))
    cells["stock"].cell_contents = SimpleNamespace(**{name: getattr(stock, name)})
    if value is entry:  # A mock is putting back what it found in the subclass's `__dict__`.
        value = replaced.pop() if replaced else getattr(stock, name)
    else:
        replaced.append(getattr(stock, name))
    setattr(stock, name, vars(value)[_METHOD] if _is_entry(value) else value)
    entry.__wrapped__ = _entry(stock, name)
    entry.__signature__ = entry.__wrapped__.__signature__


class _CoveredForward:
    """Serves a `forward` that was set on the module, as Accelerate's hooks are, and hides the subclass's.

    Pickles name the class and its two attributes.
    """

    __module__ = "keepbit.torch"
    __name__ = "forward"
    _keepbit_entry = True

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.module, self.__wrapped__ = module, forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return serve(
            self.module, "forward", self.__wrapped__, (), args, kwargs, torch.compiler.is_dynamo_compiling()
        )

    @property
    def __code__(self) -> Any:
        """For `torch.export`, which reads the file and line."""
        return type(self.module).forward.__code__


def covered(module: nn.Module, forward: Any) -> Any:
    """`forward`, made to enter keepbit if it does not yet."""
    if getattr(forward, _MARK, False):
        return forward
    if not (isinstance(forward, MethodType) and forward.__self__ is module):
        return _CoveredForward(module, forward)
    function = forward.__func__

    # It stays a method, which copies and wrappers know how to bind to another module.
    @functools.wraps(function)
    def cover(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return serve(self, "forward", function, (self,), args, kwargs, torch.compiler.is_dynamo_compiling())

    vars(cover)[_MARK] = cover
    return MethodType(cover, module)


def without_cover(forward: Any) -> Any:
    """Undo `covered`. A cover inside another library's wrapper stays, and only passes calls on."""
    if isinstance(forward, _CoveredForward):
        return forward.__wrapped__
    if isinstance(forward, MethodType) and getattr(forward, _MARK, None) is forward.__func__:
        return MethodType(vars(forward.__func__)["__wrapped__"], forward.__self__)
    return forward
