"""Which modules must read `training` as true in order to drop.

That has to be known before the module's code runs, so it goes by the names that the code uses. A module that
is missed keeps its flag off, and the block's warning names it.
"""

import functools
import inspect
import re
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from keepbit.torch._patching.code import names_in, own_methods, values_in
from keepbit.torch._private.modules import DropoutLayer

_DROPOUT = re.compile(r"(?<!mc_)dropout|scaled_dot_product|multi_head_attention", re.IGNORECASE)
_FUSED_ATTENTION = re.compile(
    r"^(scaled_dot_product|memory_efficient|multi_head|_flash)_attention|^flash_attn\w*func|ALL_ATTENTION_FUNC"
)
_LAYER_DROPPING = re.compile("layer_?drop(?!out)|drop_?layer|drop_?path|stochastic", re.IGNORECASE)
_OTHER_USE = re.compile(
    rf"^rand|bernoulli|uniform|^normal_?$|noise|jitter|{_LAYER_DROPPING.pattern}|batch_?norm|running_",
    re.IGNORECASE,
)


class Traits(NamedTuple):
    needs_flag: bool
    needs_flag_after_softmax: bool  # attention that is written out
    has_other_use: bool  # for the flag: layer dropping, noise or batch norm
    deciders: tuple[FunctionType, ...]  # the methods that read the flag, and may call a dropout
    methods: tuple[str, ...]  # those other than `forward` that may call a dropout
    dropouts: dict[str, frozenset[str]]  # for `forward` and each of those, the names by which it may


def _matching(pattern: re.Pattern[str], names: Iterable[str]) -> frozenset[str]:
    return frozenset(filter(pattern.search, names))


def _reach(name: str, methods: Sequence[tuple[str, FunctionType]]) -> set[str]:
    """The names in this method, in the methods that it calls, and in the functions that those call."""
    reached = [method for each, method in methods if each == name]
    for method in reached:
        names = names_in(method)
        reached.extend(other for each, other in methods if each in names and other not in reached)
    return names_in(
        *reached, *(each for method in reached for each in values_in(method) if inspect.isfunction(each))
    )


def _is_keepbits(value: Any) -> bool:
    home = inspect.getmodule(value) if inspect.ismodule(value) or inspect.isfunction(value) else None
    return home is not None and home.__name__.partition(".")[0] == "keepbit"


@functools.lru_cache(maxsize=1024)
def of_class(kind: type) -> Traits:
    """Attention needs the flag, since it passes `dropout_p=0.0` in eval, and so do calls to keepbit.

    Any other module keeps its flag off, which may also switch on layer dropping, noise or an extra output.
    """
    methods = own_methods(kind)
    readers = [method for _, method in methods if "training" in names_in(method)]
    has_other_use = bool(_matching(_OTHER_USE, names_in(*readers)))
    used = _reach("forward", methods) | names_in(*readers)
    after_softmax = any("drop" in name.lower() for name in used) and not has_other_use
    values = [each for method in readers for each in values_in(method)]
    keywords = {word for each in values if type(each) is tuple for word in each if type(word) is str}
    # As in `p = self.p if self.training else 0.0`, which may come before the softmax.
    picks_rate = any(type(each) is float and each == 0 for each in values)
    needs_flag = not has_other_use and bool(
        issubclass(kind, nn.MultiheadAttention)
        or _matching(_FUSED_ATTENTION, used)
        or "dropout_p" in keywords
        or (after_softmax and picks_rate and "softmax" in used)
        or any(map(_is_keepbits, values))
    )
    droppers = [
        (name, method) for name, method in methods if _matching(_DROPOUT, _reach(name, [(name, method)]))
    ]
    others = tuple(
        name
        for name, method in methods
        if ((name, method) in droppers or (needs_flag and method in readers))
        and inspect.isfunction(inspect.getattr_static(kind, name))
        and not hasattr(nn.Module, name)
    )
    deciders = tuple(method for _, method in droppers if method in readers)
    dropouts = {
        name: _matching(_DROPOUT, {kind.__name__, *_reach(name, methods)}) for name in ("forward", *others)
    }
    return Traits(needs_flag, after_softmax, has_other_use, deciders, others, dropouts)


def is_dropout(module: nn.Module) -> bool:
    """Whether dropout is all that the module does, by PyTorch's base class or by its own name."""
    name = type(module).__name__
    return isinstance(module, DropoutLayer) or (
        "dropout" in name.lower()
        and not _LAYER_DROPPING.search(name)
        and next(module.parameters(), None) is None
    )
