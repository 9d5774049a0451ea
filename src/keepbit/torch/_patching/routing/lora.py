"""Give `dropout_linear` to PEFT's LoRA layers, with no import of PEFT and no copy of its `forward`.

A layer casts its input, drops it and hands it to `lora_A`. Here the layer's own `forward` runs on a stand-in
for the layer, in which those three steps are one. The layer itself is never changed.
"""

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from keepbit.torch._arguments.tensors import uncovered
from keepbit.torch._functions.dropout import dropout, namesake_probability
from keepbit.torch._functions.linear import dropout_linear
from keepbit.torch._patching.code import source_of
from keepbit.torch._patching.memory import writes
from keepbit.torch._patching.roles import has_own_forward, is_patched, stock_class
from keepbit.torch._patching.routing import devices
from keepbit.torch._patching.watches import choices_of
from keepbit.torch._private.compiler import passes_to_compiler
from keepbit.torch._private.modules import any_is_hooked, children_of

_NEEDS_THE_REAL_LAYER = re.compile(r"super\(|self\.\w+ *[-+*/]?=[^=]")

_understood: set[Callable[..., Any]] = set()


def is_layer(module: nn.Module) -> bool:
    children = children_of(module)
    return (
        "lora_dropout" in children and "lora_A" in children and isinstance(children["lora_A"], nn.ModuleDict)
    )


def study(kind: Any) -> None:
    """Note a `forward` that hands the dropped copy to `lora_A` alone. The compiler cannot read source."""
    forward = kind.forward
    if (forward.__module__ or "").startswith("peft.tuners.lora.") and forward not in _understood:
        source = source_of(forward)
        is_plain = all(source.count(text) == 1 for text in ("lora_A(dropout(x))", "lora_A(", "dropout("))
        if is_plain and not _NEEDS_THE_REAL_LAYER.search(source):
            _understood.add(forward)


def _active_adapters(layer: Any) -> list[tuple[str, Any, Any]]:
    """Each one's name, dropout and first linear layer."""
    children = children_of(layer)
    dropouts, linears = children_of(children["lora_dropout"]), children_of(children["lora_A"])
    return [(name, dropouts[name], linears[name]) for name in layer.active_adapters if name in linears]


def _runs_plainly(module: nn.Module) -> bool:
    return has_own_forward(module) and not choices_of(module)


def is_fusable(layer: nn.Module, method: Callable[..., Any]) -> bool:
    return method is stock_class(layer).forward and not obstacle(layer)


def obstacle(layer: Any) -> str:
    """Why this LoRA layer must make the dropped copy; empty if it need not."""
    if stock_class(layer).forward not in _understood or not hasattr(layer, "lora_variant"):
        return "keepbit does not know this layer's forward, or this version of PEFT"
    if not _runs_plainly(layer):
        return "the layer's forward is wrapped, by another library or by mc_dropout"
    for adapter, drop, linear in _active_adapters(layer):
        if adapter in layer.lora_variant:
            return f"adapter {adapter} is a {type(layer.lora_variant[adapter]).__name__}, not plain LoRA"
        for name, part, kinds in (
            ("lora_dropout", drop, (nn.Dropout, nn.Identity)),
            ("lora_A", linear, (nn.Linear,)),
        ):
            if stock_class(part) not in kinds:
                return f"{name} is a {type(part).__name__}, not torch.nn's own {kinds[0].__name__}"
            if not _runs_plainly(part):
                return f"the forward of {name} is wrapped"
            if any_is_hooked([part]):
                return f"a hook on {name} may need the dropped copy"
        if isinstance(drop, nn.Dropout) and drop.inplace:
            return "lora_dropout works in place"
    return ""


def other_parts(layer: nn.Module) -> list[nn.Module]:
    """The modules that a fused layer may still call."""
    children = children_of(layer)
    return [children["base_layer"], *children_of(children["lora_B"]).values()]


class _Undropped:
    """What the stand-in's dropout gives. It is no tensor, so any use of it but `lora_A`'s raises."""

    def __init__(self, x: Tensor) -> None:
        self.x = x


def _can_be_kept(x: Tensor) -> bool:
    return uncovered("x", x) is None and (torch.compiler.is_compiling() or not x.is_inference())


class _FusedAdapter:
    """Stands in for one adapter's `lora_A`, and does its dropout too."""

    def __init__(self, drop: Any, linear: nn.Linear) -> None:
        self.drop, self.weight, self.bias = drop, linear.weight, linear.bias

    def __call__(self, undropped: _Undropped) -> Tensor:
        x, weight, drop = undropped.x, self.weight, self.drop
        p = namesake_probability("p", drop.p) if isinstance(drop, nn.Dropout) and drop.training else 0.0
        if devices.obstacle(x):
            return nn.functional.linear(nn.functional.dropout(x.to(weight.dtype), p), weight, self.bias)
        if p == 0.0 or not _can_be_kept(x) or uncovered("lora_A's weight", weight):
            return nn.functional.linear(dropout(x.to(weight.dtype), p), weight, self.bias)
        y = dropout_linear(x, weight, self.bias, p=p)
        return writes.forbid(y, x) if weight.requires_grad else y


class _FusedLayer:
    """The layer, as its `forward` sees it during one call."""

    def __init__(self, layer: Any) -> None:
        children = children_of(layer)
        # `__getattr__` would find the last two, but slowly.
        self.layer, self.base_layer, self.lora_B = layer, children["base_layer"], children["lora_B"]
        self.lora_A = {name: _FusedAdapter(drop, linear) for name, drop, linear in _active_adapters(layer)}
        self.lora_dropout = dict.fromkeys(self.lora_A, _Undropped)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def _cast_input_dtype(self, x: Tensor, dtype: torch.dtype) -> Any:
        """A widening cast is left to `dropout_linear`, which then keeps the smaller input.

        Several adapters share PEFT's cast, so that their gradients are summed before they are narrowed.
        """
        widens = x.is_floating_point() and x.itemsize < dtype.itemsize
        if x.dtype == dtype or (widens and len(self.lora_A) == 1):
            return x
        return self.layer._cast_input_dtype(x, dtype)


@passes_to_compiler
def fused_forward(layer: nn.Module, x: Tensor) -> Any:
    """Run a LoRA layer that has no `obstacle`."""
    return stock_class(layer).forward(_FusedLayer(layer), x)


def module_behind(value: Any) -> Any:
    """The dropout module whose work `value` does, or else `value` itself."""
    return value.drop if type(value) is _FusedAdapter else value


def warn_of_late_layers(module: nn.Module, consequence: str) -> None:
    """Of LoRA layers that drop, and that no patched module below this one calls."""
    for child in children_of(module).values():
        if child is None or not children_of(child) or is_patched(child):
            continue
        if not is_layer(child):
            warn_of_late_layers(child, consequence)
        elif any(isinstance(drop, nn.Dropout) and drop.training for _, drop, _ in _active_adapters(child)):
            message = (
                f"LoRA layers were added after keepbit.torch.patch. {consequence}; call patch(model) again"
            )
            warnings.warn(message, stacklevel=1)
