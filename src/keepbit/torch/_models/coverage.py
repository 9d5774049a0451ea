"""`coverage`: watch one training forward, and say who served each dropout.

The watchers report the calls that really ran. They take no part in routing, and add no hooks, since a hook
would change what a LoRA layer does.
"""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from keepbit.torch import _nodes
from keepbit.torch._models import calls, checkpoints, dropped_copies, lora
from keepbit.torch._models.blocks.watches import choices_of, watches_of
from keepbit.torch._models.calls import Args, Kwargs
from keepbit.torch._models.frames import callers
from keepbit.torch._models.held import Allocations
from keepbit.torch._models.module_state import buffers_of, set_buffers
from keepbit.torch._models.roles import check_model, is_patched
from keepbit.torch._modes import Listener
from keepbit.torch._tensors import uncovered

_HANDED_OVER = "no kernel of keepbit covers these arguments"
_HOLDS_SCORES = "attention holds its scores here; keepbit.torch.attention would not"


class Site(NamedTuple):
    """One dropout in a forward pass.

    Args:
        module: The calling module's name in `model.named_modules()`; empty for the model itself.
        op: The function that dropped.
        p: The chance to drop; NaN for a mask made by hand that does not show it.
        served_by: "keepbit" or "torch".
        reason: Why PyTorch serves it, why a LoRA layer is not fused, or that attention holds its scores.
            Otherwise it is empty.
    """

    module: str
    op: str
    p: float
    served_by: Literal["keepbit", "torch"]
    reason: str


Site.__module__ = "keepbit.torch"  # pickles name the public path


class Sites(list[Site]):
    """A list that prints as a table."""

    saved_bytes = 0
    """The memory that the forward pass allocated and kept for backward."""

    def __repr__(self) -> str:
        rows = [("module", "op", "p", "served by", "reason")]
        rows += [(site.module or "(model)", site.op, f"{site.p:g}", *site[3:]) for site in self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        served = sum(site.served_by == "keepbit" for site in self)
        total = f"keepbit serves {served} of {len(self)} sites; backward keeps {self.saved_bytes:,} bytes"
        return "\n".join([*lines, total])


def _note_on_scores(dropped: Any) -> str:
    """Attention that is written out drops the result of a softmax over each query's keys."""
    if not isinstance(dropped, torch.Tensor) or dropped.ndim < 3:
        return ""
    return _HOLDS_SCORES if "Softmax" in _nodes.kind_of(_nodes.source_of(dropped.grad_fn)[0]) else ""


class _Watcher(Listener):
    """Lies under the routers, so it sees the calls that they left to PyTorch, and keepbit's own insides."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {id(module): name for name, module in model.named_modules()}
        self.sites = Sites()
        self.is_sampled = any(map(watches_of, model.modules()))
        self.announced = ""  # the function of keepbit's that is running
        self.unlisted: str | None = "TorchScript"  # the function in hand, unless it is a site already

    def announce(self, op: str) -> None:
        self.announced = self.announced or op

    def note_call(self, op: str, data: Any, p: Any) -> None:
        if op == "dropout" and p > 0 and uncovered("input", data):  # PyTorch's function comes next
            return self.announce(op)
        op, self.announced = self.announced or op, ""
        if p > 0:
            reason = "" if op == "dropout_linear" else self._fusion_obstacle()
            self.add(op, p, "keepbit", reason or ("" if "att" in op else _note_on_scores(data)))
        elif "att" in op and not self.is_sampled:
            self.add(op, p, "keepbit", "")

    def report(self, module: nn.Module, op: str, p: float, served_by: Any, reason: str) -> None:
        if (name := self.names.get(id(module))) is None:
            return
        if p > 0 and self.sites and (self.sites[-1].module, self.sites[-1].p) == (name, p):
            self.sites[-1] = self.sites[-1]._replace(reason=reason or self.sites[-1].reason)
        else:
            self.sites.append(Site(name, op, float(p), served_by, reason))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        dropper = calls.find(function)
        drops = dropper is not None and dropper.drops(args, kwargs)
        if dropper is not None:
            op, self.announced = self.announced, ""
            if drops:
                reason = "" if op else self._routing_obstacle() or dropper.obstacle(args, kwargs)
                self.add(
                    op or function.__name__, dropper.p.read(args, kwargs), "torch", reason or _HANDED_OVER
                )
        enclosing = self.unlisted
        self.unlisted = None if drops else getattr(function, "__name__", "")
        try:
            return function(*args, **kwargs)
        finally:
            self.unlisted = enclosing

    def modules(self) -> list[nn.Module]:
        """The model's modules that are running, from the inside out."""
        # In Python 3.12, a frame that reads its own locals makes a cycle, which holds its callers' tensors.
        frames = (frame for frame in callers() if frame.f_globals is not globals())
        selves = (lora.module_behind(frame.f_locals.get("self")) for frame in frames)
        return list({id(module): module for module in selves if id(module) in self.names}.values())

    def add(self, op: str, p: Any, served_by: Literal["keepbit", "torch"], reason: str) -> None:
        self.sites.append(Site(self.names[id(self.modules()[0])], op, float(p), served_by, reason))

    def _routing_obstacle(self) -> str:
        served = [module for module in self.modules() if is_patched(module) or choices_of(module)]
        if not served:
            return "the model is not patched"
        if not (served[0].training or choices_of(served[0])):
            return "the module is in eval mode"
        return checkpoints.obstacle()

    def _fusion_obstacle(self) -> str:
        innermost, *outer = self.modules()
        layer: Any = next(filter(lora.is_layer, outer[:1]), None)
        if layer is None or innermost not in layer.lora_dropout.values():
            return ""
        if not is_patched(layer):
            return "not fused: the layer was added after patch"
        return "not fused: " + (lora.obstacle(layer) or "the layer was given further arguments")


class _MaskWatcher(TorchDispatchMode):
    """Finds masks that are drawn out of a function mode's sight: in an LSTM, in TorchScript or by hand."""

    supports_higher_order_operators = True

    def __init__(self, watcher: _Watcher) -> None:
        super().__init__()
        self.watcher, self.allocations = watcher, Allocations()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        p = self._chance_to_drop(operator.name().removeprefix("aten::").partition(".")[0], args, kwargs)
        if p and self.watcher.unlisted is not None:
            self.watcher.add(self.watcher.unlisted, p, "torch", "its mask is drawn out of keepbit's reach")
        results = operator(*args, **kwargs)
        self.allocations.note((args, kwargs), results)
        return results

    def _chance_to_drop(self, name: str, args: Args, kwargs: Kwargs) -> float | None:
        if name in ("bernoulli", "bernoulli_"):
            keep = calls.Option(1, "p", 0.5 if name == "bernoulli_" else math.nan).read(args, kwargs)
            return round(1 - keep, 12) if isinstance(keep, float) else math.nan
        if name == "native_dropout":
            return args[1] if args[2] else None
        if name in ("_cudnn_rnn", "miopen_rnn", "rand", "rand_like"):
            module = self.watcher.modules()[0]
            if isinstance(module, nn.RNNBase):
                return module.dropout if module.num_layers > 1 else None
            if "drop" in type(module).__name__.lower():
                return getattr(module, "drop_prob", getattr(module, "p", math.nan))
        return None


@contextmanager
def _training_on_trial(model: nn.Module) -> Iterator[None]:
    """Put the model in training, on copies of its buffers, and then leave no trace.

    A model inside `mc_dropout` stays in its mode, and its blocks' seeds are rewound.
    """
    watches = [watch for module in model.modules() for watch in watches_of(module)]
    streams = {watch.seeds: watch.seeds.numbers.getstate() for watch in watches if watch.seeds}
    saved = [(module, module.training, buffers_of(module)) for module in model.modules()]
    copies = {id(buffer): buffer.clone() for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)}
    unmade = [module for module in model.modules() if any(map(nn.parameter.is_lazy, module.buffers(False)))]
    was_training, python_state, numpy_state = model.training, random.getstate(), np.random.get_state()
    try:
        for module, _, buffers in saved:
            set_buffers(module, {name: copies.get(id(buffer), buffer) for name, buffer in buffers.items()})
        if not watches:
            model.train()
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        model.train(was_training)
        for module, training, buffers in saved:
            module.training = training
            set_buffers(module, buffers)
        for module in unmade:  # a lazy norm has made its statistics by now, from the trial's batch
            getattr(module, "reset_running_stats", lambda: None)()
        for stream, state in streams.items():
            stream.numbers.setstate(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def coverage(model: nn.Module, /, *args: Any, **kwargs: Any) -> Sites:
    """Run `model(*args, **kwargs)` once in training, and list every dropout that ran, in order.

    Inside `mc_dropout` the model runs as it is, so the list shows the dropout that is on. The list prints as
    a table, and its `saved_bytes` is the memory that the pass kept for backward. The model's mode, its
    buffers and the random state are left as they were.
    """
    check_model(model)
    watcher = _Watcher(model)
    masks = _MaskWatcher(watcher)
    with _training_on_trial(model), torch.compiler.set_stance("force_eager"), torch.enable_grad():
        with dropped_copies.despite_dispatch_mode(), masks, watcher:
            outputs = model(*args, **kwargs)
        graph = masks.allocations.graph(outputs)
        del outputs
        watcher.sites.saved_bytes = masks.allocations.held_bytes(model)
        del graph
    return watcher.sites
