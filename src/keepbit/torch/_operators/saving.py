"""What reaches backward. Kernels trust it, and a hook or `.data =` may have swapped a tensor for another."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from keepbit.torch._internals import are_bare


class WriteWatch:
    """Tells whether a tensor has been written in place since, without keeping its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.witness = tensor.detach()  # It shares the count of writes, and goes on doing so once emptied.
        if are_bare((tensor,)):
            self.witness.data = tensor.new_empty(0)
        self.version = self.witness._version

    def has_seen_a_write(self) -> bool:
        return self.witness._version != self.version


def _types_and_shapes(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if tensor is None else (tensor.dtype, tensor.shape) for tensor in tensors]


def save_checked(ctx: Any, tensors: Sequence[Tensor | None], results: Sequence[Tensor]) -> None:
    """Save `tensors` for `saved_unchanged`, and note what the gradients of `results` must be like."""
    ctx.save_for_backward(*tensors)
    ctx.saved_as, ctx.results_as = _types_and_shapes(tensors), _types_and_shapes(results)


def saved_unchanged(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """The saved tensors, once they and the gradients are found to fit."""
    for gradient, result in zip(_types_and_shapes(gradients), ctx.results_as, strict=True):
        if gradient is not None and gradient != result:
            raise RuntimeError(
                f"a result of {result} got a gradient of {gradient}; a hook must keep its type and shape"
            )
    saved: tuple[Tensor, ...] = ctx.saved_tensors
    if (found := _types_and_shapes(saved)) != ctx.saved_as:
        raise RuntimeError(
            f"the tensors saved for backward were {ctx.saved_as}, and came back as {found}; "
            "a saved-tensor hook must restore each one's type and shape"
        )
    return saved
