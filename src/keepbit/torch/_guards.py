"""Caches whose entries hold for tensors of one signature."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from keepbit._cpu.program import PLAN_CACHE_SIZE
from keepbit._cpu.threads.teams import framework_threads
from keepbit.torch._backend import backend_for
from keepbit.torch._internals import signature_check

Guards = list[Callable[[Any], bool]]

_Value = TypeVar("_Value")
_MOST_ALIKE = 16  # entries that differ only in strides, types or the shapes of later tensors
_is_absent = partial(operator.is_, None)


def guards_for(tensors: Sequence[Tensor | None]) -> Guards:
    """A check for each, or for its absence."""
    return [_is_absent if tensor is None else signature_check(tensor) for tensor in tensors]


def key_for(options: Hashable, first: Any) -> Hashable | None:
    """All that a launcher depends on and the guards do not check. None if no entry can hold."""
    if (type(first) is not Tensor and type(first) is not Parameter) or first.is_nested:
        return None
    threads = framework_threads(torch.get_num_threads())
    return options, first.shape, torch.is_grad_enabled(), threads, backend_for(False)


class GuardedCache(Generic[_Value]):
    """It starts again when it is full, which costs a lookup nothing."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[tuple[Guards, _Value]]] = {}

    def find(self, key: Hashable, tensors: Sequence[Any]) -> _Value | None:
        try:
            alike = self._entries.get(key, ())
        except TypeError:  # a symbolic size
            return None
        for guards, value in alike:
            if all(map(operator.call, guards, tensors)):
                return value
        return None

    def keep(self, key: Hashable, tensors: Sequence[Tensor | None], value: _Value) -> _Value:
        if len(self._entries) >= PLAN_CACHE_SIZE:
            self._entries.clear()
        if key is not None:
            self._entries[key] = [
                (guards_for(tensors), value),
                *self._entries.get(key, [])[: _MOST_ALIKE - 1],
            ]
        return value
