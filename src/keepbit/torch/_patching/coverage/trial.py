"""`coverage`: run one training forward under the watchers, and leave no trace of it."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from keepbit.torch._patching.coverage.sites import Sites
from keepbit.torch._patching.coverage.watchers import CallWatcher, MaskWatcher
from keepbit.torch._patching.interrupts import Undoing
from keepbit.torch._patching.memory.dropped_copies import LEDGER
from keepbit.torch._patching.roles import check_model
from keepbit.torch._patching.watches import watches_of
from keepbit.torch._private import modes
from keepbit.torch._private.compiler import stance_restorer
from keepbit.torch._private.modules import buffers_of, set_buffers


def _restorers(model: nn.Module) -> list[Callable[[], Any]]:
    """For all that a forward pass in training may change."""
    steps: list[Callable[[], Any]] = [
        stance_restorer(),
        partial(torch.set_grad_enabled, torch.is_grad_enabled()),
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
        partial(torch.set_rng_state, torch.get_rng_state()),
        partial(model.train, model.training),
    ]
    if torch.cuda.is_initialized():
        steps.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
    for module in model.modules():
        steps += (
            partial(setattr, module, "training", module.training),
            partial(set_buffers, module, buffers_of(module)),
        )
        if any(map(nn.parameter.is_lazy, module.buffers(False))):  # the trial would give it its statistics
            steps.append(getattr(module, "reset_running_stats", lambda: None))
    streams = {watch.seeds for module in model.modules() for watch in watches_of(module) if watch.seeds}
    return steps + [stream.restorer() for stream in streams]


def _copy_buffers(model: nn.Module) -> None:
    copies = {id(buffer): buffer.clone() for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)}
    for module, buffers in [(module, buffers_of(module)) for module in model.modules()]:
        set_buffers(module, {name: copies.get(id(buffer), buffer) for name, buffer in buffers.items()})


def coverage(model: nn.Module, /, *args: Any, **kwargs: Any) -> Sites:
    """Run `model(*args, **kwargs)` once in training, and list every dropout that ran, in order.

    Inside `mc_dropout` the model runs as it is, so the list shows the dropout that is on. The list prints as
    a table, and its `saved_bytes` is the memory that the pass kept for backward. The model's mode, its
    buffers and the random state are left as they were.
    """
    check_model(model)
    calls = CallWatcher(model)
    masks = MaskWatcher(calls)
    with Undoing(*_restorers(model)):
        _copy_buffers(model)
        if not calls.is_sampled:
            model.train()
        torch.compiler.set_stance("force_eager")
        torch.set_grad_enabled(True)
        with Undoing(modes.restorer(), partial(setattr, LEDGER, "is_only_watched", False)):
            LEDGER.is_only_watched = True
            modes.push_dispatch_mode(masks)
            modes.exchange((), [calls])
            outputs = model(*args, **kwargs)
        graph = masks.allocations.graph(outputs)
        del outputs
        calls.sites.saved_bytes = masks.allocations.held_bytes(model)
        del graph
    return calls.sites
