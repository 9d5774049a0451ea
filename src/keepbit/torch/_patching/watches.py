"""The open `mc_dropout` blocks of each module, and what each block has seen of it."""

from typing import Any

from torch import nn

from keepbit.torch._private.modules import PRE_HOOKS

_KEY = "_keepbit_sampling"
_HOOK_ID = -1  # PyTorch's count from 0, and a fixed one spares a recompile for each block


class Watch:
    """One block's view of one module."""

    def __init__(self, chosen: bool, is_dropout: bool, traits: Any, p: float | None, seeds: Any) -> None:
        self.chosen, self.traits, self.p, self.seeds = chosen, traits, p, seeds
        self.is_dropout = is_dropout  # any random number that it draws is for a mask
        self.ran = self.drew = self.saw_zero_rate = self.read_flag_as_off = False
        self.trouble = ""


class _Sampling:
    """A shallow clone of the module shares this, and so follows the same blocks to their end."""

    def __init__(self, owner: int = 0) -> None:
        self.owner = owner
        # Oldest first. Each is replaced whole, so that other threads read it without a lock.
        self.watches: tuple[Watch, ...] = ()
        self.choices: tuple[Watch, ...] = ()

    def set(self, watches: tuple[Watch, ...]) -> None:
        self.watches, self.choices = watches, tuple(watch for watch in watches if watch.chosen)

    def __reduce__(self) -> Any:
        return _Sampling, ()


def watches_of(module: nn.Module) -> tuple[Watch, ...]:
    sampling = module.__dict__.get(_KEY)
    return () if sampling is None else sampling.watches


def choices_of(module: nn.Module) -> tuple[Watch, ...]:
    """The watches of the blocks that chose the module. The last one rules."""
    sampling = module.__dict__.get(_KEY)
    return () if sampling is None else sampling.choices


def note_call(module: nn.Module) -> tuple[Watch, ...]:
    """Return `choices_of(module)`."""
    for watch in watches_of(module):
        watch.ran = True
    return choices_of(module)


def _stop_fast_path(module: nn.Module, args: Any) -> None:
    """A transformer layer takes its fast path, which calls no child, only if no child has a hook."""


def add(module: nn.Module, watch: Watch) -> None:
    attributes = vars(module)
    if _KEY not in attributes or attributes[_KEY].owner != id(module):
        attributes[_KEY] = _Sampling(id(module))
    attributes[_KEY].set((*watches_of(module), watch))
    if watch.chosen and (watch.is_dropout or isinstance(module, nn.MultiheadAttention)):
        attributes[PRE_HOOKS][_HOOK_ID] = _stop_fast_path


def remove(module: nn.Module, watch: Watch) -> None:
    """It need not have been added."""
    attributes = vars(module)
    attributes.get(_KEY, _Sampling()).set(tuple(other for other in watches_of(module) if other is not watch))
    if not choices_of(module):
        attributes[PRE_HOOKS].pop(_HOOK_ID, None)
    if not watches_of(module):
        attributes.pop(_KEY, None)


def without_sampling(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes as a copy of it is to have them."""
    attributes = {name: value for name, value in attributes.items() if name != _KEY}
    if _HOOK_ID in attributes.get(PRE_HOOKS, ()):
        attributes[PRE_HOOKS] = attributes[PRE_HOOKS].copy()
        attributes[PRE_HOOKS].pop(_HOOK_ID, None)
    return attributes
