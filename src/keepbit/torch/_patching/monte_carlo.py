"""`mc_dropout`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from keepbit.torch._arguments.seeds import seed_on_host
from keepbit.torch._functions.dropout import namesake_probability
from keepbit.torch._patching import roles, watches
from keepbit.torch._patching.classes.subclasses import ROLE_LOCK, change_role
from keepbit.torch._patching.code import allows_subclass
from keepbit.torch._patching.interrupts import Undoing
from keepbit.torch._patching.roles import Model, check_model, descends_from, stock_class
from keepbit.torch._patching.sampling import report, traits
from keepbit.torch._patching.sampling.seeds import SeedStream


def _matches(model: nn.Module, argument: str, patterns: Any) -> set[int]:
    """The ids of the modules that the patterns name, and of all below them."""
    listed = [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else list(patterns)
    named, found = dict(model.named_modules(remove_duplicate=False)), set[int]()
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{argument} holds {pattern!r}; it must be a list of patterns, such as ['encoder.*']"
            )
        matched = [module for name, module in named.items() if fnmatchcase(name, pattern)]
        if not matched:
            raise ValueError(
                f"{argument} holds {pattern!r}, which matches no module; it must match a name in "
                f"model.named_modules(), such as {list(named)[-1]!r}"
            )
        found.update(id(part) for module in matched for part in module.modules())
    return found


def _can_be_sampled(module: nn.Module) -> bool:
    kind = stock_class(module)
    if descends_from(kind, "ScriptModule") or not allows_subclass(kind):
        return False
    if not roles.has_own_forward(module) and not descends_from(kind, "OptimizedModule"):
        return True
    return roles.may_drop(kind) or isinstance(module, nn.RNNBase) or bool(traits.of_class(kind).methods)


def _stop_watching(module: nn.Module, watch: watches.Watch) -> None:
    with ROLE_LOCK:
        watches.remove(module, watch)
        change_role(module, sampled=bool(watches.watches_of(module)))


class _Block(Undoing):
    def __init__(self, model: nn.Module, chosen: set[int], p: float | None, seed: int | None) -> None:
        super().__init__()
        self.model, self.chosen, self.p, self.seed = model, chosen, p, seed
        self.seen: dict[int, watches.Watch] = {}

    def __enter__(self) -> Any:
        super().__enter__()
        seeds = None if self.seed is None else SeedStream(self.seed)
        self.steps += [] if seeds is None else [seeds.close]
        # The modules that are left out are watched too: a chosen parent's mode must not reach into them.
        for module in self.model.modules():
            known = traits.is_dropout(module), traits.of_class(stock_class(module))
            watch = self.seen[id(module)] = watches.Watch(id(module) in self.chosen, *known, self.p, seeds)
            if _can_be_sampled(module):
                self.steps.append(partial(_stop_watching, module, watch))
                with ROLE_LOCK:
                    change_role(module, sampled=True)
                    watches.add(module, watch)
        return self.model

    def leave(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        super().leave(kind, error, traceback)
        if error is None and (message := report.warning(self.model, self.seen)):
            warnings.warn(message, stacklevel=2)


def mc_dropout(
    model: Model,
    *,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    p: float | None = None,
    seed: int | Tensor | None = None,
) -> AbstractContextManager[Model]:
    """Turn on the dropout of a model in eval mode, for Monte Carlo estimates of its uncertainty.

    Inside the block every call draws new masks, in every thread, whether or not the model is patched, under
    `no_grad` too, and even if something calls `model.eval()`. Batch norm and layer dropping stay off. Blocks
    may nest and overlap, and the newest that chose a dropout gives its `p` and `seed`. Leaving the block
    warns if no mask was drawn, and names any chosen dropout that stayed off.

    Args:
        model: Any module. When its last block ends, it is as it was.
        include: `fnmatch` patterns on the names in `model.named_modules()`. Only those modules, and what
            lies below them, are turned on. None chooses all.
        exclude: Patterns for the modules to leave as they are, even if they are included.
        p: Replaces the rate of each chosen dropout whose own is above 0.
        seed: Makes the block's samples repeat, if its calls come in the same order. The default generator is
            then left as it was.
    """
    check_model(model)
    p = None if p is None else namesake_probability("p", p)
    seed = None if seed is None else seed_on_host(seed)
    chosen = _matches(model, "include", "*" if include is None else include)
    return _Block(model, chosen - _matches(model, "exclude", () if exclude is None else exclude), p, seed)
