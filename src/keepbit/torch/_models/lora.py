"""Give `dropout_linear` to PEFT's LoRA layers, with no import of PEFT and no copy of its `forward`.

A layer casts its input, drops it and hands it to `lora_A`. The router sees those three calls. It lets the
dropout pass, and answers `lora_A`'s `F.linear` with `dropout_linear` on the input from before the cast.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from itertools import takewhile
from types import CodeType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from keepbit.torch._dropout import dropout_linear
from keepbit.torch._models.calls import DROPOUT, Args, Kwargs
from keepbit.torch._models.checkpoints import callers

WATCHED = (F.linear, Tensor.to)  # what `Fusion.call` must see

_PACKAGE = "peft.tuners.lora."
_KNOWN_USE = "lora_A(dropout(x))"

_understood: set[Callable[..., Any]] = set()


def is_layer(module: nn.Module) -> bool:
    children = module._modules
    return (
        "lora_dropout" in children and "lora_A" in children and isinstance(children["lora_A"], nn.ModuleDict)
    )


def pairs(layer: Any) -> list[tuple[nn.Module, nn.Module]]:
    """Each adapter's dropout, and the module that it feeds."""
    return [(layer.lora_dropout[name], linear) for name, linear in layer.lora_A.items()]


def study(kind: type[nn.Module]) -> None:
    """Note whether the class's `forward` is PEFT's, and hands the dropped copy straight to `lora_A`.

    This happens ahead of the call, where the compiler could not read source.
    """
    forward = kind.forward
    if (forward.__module__ or "").startswith(_PACKAGE) and forward not in _understood:
        with contextlib.suppress(OSError):
            if _KNOWN_USE in inspect.getsource(forward):
                _understood.add(forward)


def _is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def obstacle(layer: Any, own_forward: Callable[[nn.Module], bool]) -> str:
    """Why this LoRA layer must make the dropped copy; empty if it need not."""
    if type(layer).forward not in _understood or not hasattr(layer, "lora_variant"):
        return "keepbit does not know this layer's forward, or this version of PEFT"
    if not own_forward(layer):
        return "the layer's forward is wrapped"
    dropouts, linears = layer.lora_dropout, layer.lora_A
    for adapter in layer.active_adapters:
        if adapter not in linears:
            continue
        if adapter in layer.lora_variant:
            return f"adapter {adapter} is a {type(layer.lora_variant[adapter]).__name__}, not plain LoRA"
        for name, part, kinds in (
            ("lora_dropout", dropouts[adapter], (nn.Dropout, nn.Identity)),
            ("lora_A", linears[adapter], (nn.Linear,)),
        ):
            if type(part) not in kinds:
                return f"{name} is a {type(part).__name__}, not an nn.{kinds[0].__name__}"
            if not own_forward(part):
                return f"the forward of {name} is wrapped"
            if _is_hooked(part):
                return f"a hook on {name} may need the dropped copy"
            if type(part) is nn.Dropout and part.inplace:
                return f"{name} works in place"
    return ""


class Fusion:
    """Follows one call to a LoRA layer that has no `obstacle`."""

    def __init__(self, layer: Any, x: Tensor) -> None:
        self.layer = layer
        self.dropouts = layer.lora_dropout.values()
        self.x = x  # as the layer has it now
        self.uncast = x  # as it was before the latest cast
        self.owed_p: float | None = None  # of a dropout that was let pass

    def includes(self, module: nn.Module) -> bool:
        return any(module is dropout for dropout in self.dropouts)

    def defers(self, args: Args, kwargs: Kwargs) -> bool:
        """Take over this call to `F.dropout`, if it is the adapter's."""
        if DROPOUT.data.read(args, kwargs) is not self.x:
            return False
        self._check_nothing_owed()
        self.owed_p = DROPOUT.p.read(args, kwargs)
        return True

    def call(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if self.owed_p is not None and function is F.linear and args[0] is self.x:
            p, self.owed_p = self.owed_p, None
            x = self.uncast if self.x.dtype == args[1].dtype else self.x
            return dropout_linear(x, *args[1:], **kwargs, p=p)
        result = function(*args, **kwargs)
        if function is Tensor.to and args[0] is self.x and len(args) == 1 and list(kwargs) == ["dtype"]:
            self.uncast, self.x = self.x, result
        return result

    def finish(self) -> None:
        del self.x, self.uncast  # A checkpoint may hold on to the router, and must not hold activations.
        self._check_nothing_owed()

    def _check_nothing_owed(self) -> None:
        if self.owed_p is not None:
            raise RuntimeError(
                f"{type(self.layer).__name__} did not hand its dropped input to lora_A, so keepbit cannot "
                "fuse the two; call keepbit.torch.unpatch on that layer"
            )


def warn_of_unpatched_layer(innermost: nn.Module, scope_code: CodeType) -> None:
    """Warn if a LoRA layer lies between the call in hand and the innermost patched module."""
    if is_layer(innermost):
        return
    frames = takewhile(lambda frame: frame.f_code is not scope_code, callers())
    if any(frame.f_globals.get("__name__", "").startswith(_PACKAGE) for frame in frames):
        warnings.warn(
            "LoRA layers were added after keepbit.torch.patch. They get one-bit dropout, but still keep a "
            "dropped copy of their input; call patch(model) again to save that too",
            stacklevel=1,
        )
