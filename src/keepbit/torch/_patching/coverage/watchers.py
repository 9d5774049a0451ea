"""The modes that say who served each dropout.

They report the calls that really ran. They take no part in routing, and add no hooks, since a hook would
change what a LoRA layer does.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from keepbit.torch._functions.namesakes import left_to_pytorch
from keepbit.torch._functions.observers import Listener, Server
from keepbit.torch._patching.coverage.held import Allocations
from keepbit.torch._patching.coverage.sites import Site, Sites
from keepbit.torch._patching.roles import is_patched
from keepbit.torch._patching.routing import calls, checkpoints, lora
from keepbit.torch._patching.routing.calls import Args, Kwargs
from keepbit.torch._patching.watches import choices_of, watches_of
from keepbit.torch._private import nodes
from keepbit.torch._private.dispatch import FUSED_RECURRENT_OPERATORS
from keepbit.torch._private.modes import DispatchMode
from keepbit.torch._private.stack import running_objects

_HANDED_OVER = "no kernel of keepbit covers these arguments"
_HOLDS_SCORES = "attention holds its scores here; keepbit.torch.attention would not"


def _note_on_scores(dropped: Any) -> str:
    """Attention that is written out drops the result of a softmax over each query's keys."""
    if not isinstance(dropped, torch.Tensor) or dropped.ndim < 3:
        return ""
    return _HOLDS_SCORES if "Softmax" in nodes.kind_of(nodes.source_of(dropped.grad_fn)[0]) else ""


class CallWatcher(Listener):
    """Lies under the routers, so it sees the calls that they left to PyTorch. keepbit tells it of its own."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {id(module): name for name, module in model.named_modules()}
        self.sites = Sites()
        self.is_sampled = any(map(watches_of, model.modules()))
        self.announced = ""  # the function of keepbit's that is running
        self.unlisted: str | None = "TorchScript"  # the function in hand, unless it is a site already

    def announce(self, op: str) -> None:
        self.announced = self.announced or op

    def note_call(self, op: str, data: Any, p: Any) -> None:
        if op == "dropout" and p > 0 and left_to_pytorch("input", data):  # PyTorch's function comes next
            return self.announce(op)
        op, self.announced = self.announced or op, ""
        if p > 0:
            reason = "" if op == "dropout_linear" else self._fusion_obstacle()
            self.add(op, p, "keepbit", reason or ("" if "att" in op else _note_on_scores(data)))
        elif "att" in op and not self.is_sampled:
            self.add(op, p, "keepbit", "")

    def report(self, module: nn.Module, op: str, p: float, served_by: Server, reason: str) -> None:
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
        selves = map(lora.module_behind, running_objects(but_in=globals()))
        return list({id(module): module for module in selves if id(module) in self.names}.values())

    def add(self, op: str, p: Any, served_by: Server, reason: str) -> None:
        self.sites.append(Site(self.names[id(self.modules()[0])], op, float(p), served_by, reason))

    def _routing_obstacle(self) -> str:
        served = [module for module in self.modules() if is_patched(module) or choices_of(module)]
        if not served:
            return "the model is not patched"
        if not (served[0].training or choices_of(served[0])):
            return "the module is in eval mode"
        return checkpoints.in_scope()[1]

    def _fusion_obstacle(self) -> str:
        innermost, *outer = self.modules()
        layer: Any = next(filter(lora.is_layer, outer[:1]), None)
        if layer is None or innermost not in layer.lora_dropout.values():
            return ""
        if not is_patched(layer):
            return "not fused: the layer was added after patch"
        return "not fused: " + (lora.obstacle(layer) or "the layer was given further arguments")


class MaskWatcher(DispatchMode):
    """Finds masks that are drawn out of a function mode's sight: in an LSTM, in TorchScript or by hand."""

    supports_higher_order_operators = True

    def __init__(self, watcher: CallWatcher) -> None:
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
        if name in (*FUSED_RECURRENT_OPERATORS, "rand", "rand_like"):
            module = self.watcher.modules()[0]
            if isinstance(module, nn.RNNBase):
                return module.dropout if module.num_layers > 1 else None
            if "drop" in type(module).__name__.lower():
                return getattr(module, "drop_prob", getattr(module, "p", math.nan))
        return None
