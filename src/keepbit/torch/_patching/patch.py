"""`patch` and `unpatch`."""

from typing import Literal

from keepbit.torch._patching.classes.subclasses import change_role
from keepbit.torch._patching.roles import Model, check_model


def patch(model: Model, *, attention: Literal["dropout", "always"] = "dropout") -> Model:
    """Make the model's dropout in training keepbit's, in place, and return the model.

    This covers dropout modules, calls to `F.dropout` and its 1d to 3d forms, attention with dropout on the
    CPU (`F.scaled_dot_product_attention` and `nn.MultiheadAttention`), and PEFT's LoRA layers. A module that
    may drop gets a subclass of its class, with the same name. Nothing else changes: not the eval output, the
    `state_dict`, the hooks or any other model. Call it again after adding modules; `coverage` shows what it
    reached.

    With `attention="always"`, keepbit serves attention without dropout too, in training on the CPU. The
    latest call sets that for the whole model.
    """
    check_model(model)
    if not (isinstance(attention, str) and attention in ("dropout", "always")):
        error = ValueError if isinstance(attention, str) else TypeError
        raise error(f"attention is {attention!r}; it must be 'dropout' or 'always'")
    for module in model.modules():
        change_role(module, patched=True, serves_all_attention=attention == "always")
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place, and return the model."""
    check_model(model)
    for module in model.modules():
        change_role(module, patched=False)
    return model
