"""A formula's gradients by autograd, for an operator whose definition gives none."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from keepbit._formulas.namespace import Named
from keepbit.torch._arguments.tensors import without_autocast
from keepbit.torch._private.dispatch import are_bare, is_bare_call


def pull_back(
    formula: Callable[..., Named], options: Any, needs: Collection[str], operands: Named, grads: Named
) -> Named:
    """The gradients in `needs` of an operator's formula. They can be differentiated in turn."""
    wanted = [name for name in operands if name in needs]

    def of_wanted(*values: Tensor) -> list[Tensor]:
        results = formula(options, **operands | dict(zip(wanted, values, strict=True)))
        return [results[name] for name in grads]

    inputs = [operands[name] for name in wanted]
    with without_autocast(inputs[0]):
        return dict(zip(wanted, _vjp(of_wanted, inputs, list(grads.values())), strict=True))


def _vjp(
    function: Callable[..., list[Tensor]], inputs: list[Tensor], cotangents: list[Tensor]
) -> Sequence[Any]:
    # Only `torch.func` works inside its own transforms, and only plain autograd under saved-tensor hooks.
    if not (is_bare_call() and are_bare(inputs)):
        return torch.func.vjp(function, *inputs)[1](cotangents)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [tensor.view_as(tensor) for tensor in inputs]  # so that no input counts as part of another
        pairs = [pair for pair in zip(function(*inputs), cotangents, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [torch.zeros_like(tensor) for tensor in inputs]
    results, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(results, inputs, grads, create_graph=create_graph, materialize_grads=True)
