"""Backward keeps some inputs of which the stock model keeps copies, so a later write to one must raise.

Autograd sees to that, except under saved-tensor hooks, as in a non-reentrant checkpoint.
"""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from keepbit.torch._private.autograd import has_saved_tensor_hooks
from keepbit.torch._private.dispatch import are_bare
from keepbit.torch._runtime.autograd import WriteWatch


def forbid(result: Tensor, *kept: Tensor) -> Tensor:
    """Return `result`, whose backward now raises if one of `kept` has been written in place."""
    if is_dynamo_compiling() or not has_saved_tensor_hooks() or result.grad_fn is None:
        return result
    watches = [WriteWatch(each) for each in kept if are_bare((each,)) and not each.is_inference()]

    def check(gradients: Any) -> None:
        if any(watch.has_seen_a_write() for watch in watches):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                "operation: the input of a patched LoRA layer or attention; write `x = x + y` for `x += y`"
            )

    result.grad_fn.register_prehook(check)
    return result
