"""Caches whose entries hold for tensors of one signature."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor, get_num_threads, is_grad_enabled
from torch.nn import Parameter

from keepbit._cpu.program import PLAN_CACHE_SIZE
from keepbit._cpu.threads import teams
from keepbit.torch._backend import backend_for
from keepbit.torch._generated import Code, define
from keepbit.torch._internals import signature_check

Guard = Callable[..., bool]

_Value = TypeVar("_Value")
_MOST_ALIKE = 16  # entries that differ only in strides, types or the shapes of later tensors


def guard_for(tensors: Sequence[Tensor | None]) -> Guard:
    """Checks that its arguments are like these, and absent where they are."""
    # One check of them all would refuse a tensor that is passed twice.
    checks = {f"check_{at}": signature_check(each) for at, each in enumerate(tensors) if each is not None}
    conditions = [
        f"tensor_{at} is None" if each is None else f"check_{at}(tensor_{at})"
        for at, each in enumerate(tensors)
    ]
    names = (f"tensor_{at}" for at in range(len(tensors)))
    return define("guard", names, Code([f"return {' and '.join(conditions)}"], checks))


def key_for(options: Hashable, first: Any) -> Hashable | None:
    """All that a launcher depends on and the guards do not check. None if no entry can hold."""
    if (type(first) is not Tensor and type(first) is not Parameter) or first.is_nested:
        return None
    backend = first.is_cuda or backend_for(False)
    return options, first.shape, is_grad_enabled(), get_num_threads(), teams.chosen, backend


class GuardedCache(Generic[_Value]):
    """It starts again when it is full, which costs a lookup nothing."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[tuple[Guard, _Value]]] = {}

    def find(self, key: Hashable, tensors: Sequence[Any]) -> _Value | None:
        try:
            alike = self._entries.get(key, ())
        except TypeError:  # a symbolic size
            return None
        for guard, value in alike:
            if guard(*tensors):
                return value
        return None

    def keep(self, key: Hashable, tensors: Sequence[Tensor | None], value: _Value) -> _Value:
        if len(self._entries) >= PLAN_CACHE_SIZE:
            self._entries.clear()
        if key is not None:
            self._entries[key] = [
                (guard_for(tensors), value),
                *self._entries.get(key, [])[: _MOST_ALIKE - 1],
            ]
        return value
