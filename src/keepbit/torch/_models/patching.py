"""`patch` and `unpatch`."""

import inspect
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from keepbit.torch._models.forward import install, installed

Model = TypeVar("Model", bound=nn.Module)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")


def _may_drop(module: nn.Module) -> bool:
    """Whether dropout may be called from this module's own Python `forward`."""
    forward = inspect.getattr_static(type(module), "forward")
    if not inspect.isfunction(forward) or forward is nn.Module.forward:  # TorchScript, ModuleList
        return False
    package, _, file = (forward.__module__ or "").rpartition(".")
    if package == "torch.nn.modules":
        return file in ("dropout", "rnn", "container") or next(module.children(), None) is not None
    return True


def modules_that_may_drop(model: nn.Module) -> Iterator[nn.Module]:
    return filter(_may_drop, model.modules())


def patch(model: Model) -> Model:
    """Make the model's dropout in training keepbit's, in place, and return the model.

    This covers dropout modules, calls to `F.dropout` and its 1d to 3d forms, attention with dropout on the
    CPU (`F.scaled_dot_product_attention` and `nn.MultiheadAttention`), and PEFT's LoRA layers. Nothing else
    changes: not the eval output, the `state_dict`, the hooks or any other model. Call it again after adding
    modules; `coverage` shows what it reached.
    """
    check_model(model)
    for module in modules_that_may_drop(model):
        install(module).patched = True
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place, and return the model."""
    check_model(model)
    for module in model.modules():
        if forward := installed(module):
            forward.patched = False
            forward.remove_if_idle()
    return model
