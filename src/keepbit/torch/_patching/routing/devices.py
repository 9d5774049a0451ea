"""The dropout on a GPU that stays PyTorch's, so that `patch` makes no model fail or slow down."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from keepbit.torch._private.compiler import constant_when_traced
from keepbit.torch._runtime.triton import availability

# A call from Python, with its seed's draw, takes the host some tens of microseconds more than PyTorch's own.
# Only work on the device hides that, and at 3 TB/s an H100 drops 2**22 float32 elements in 11 us. So below
# this size a model may wait for the host at each dropout, to save under 4 MB of mask.
FEWEST_ELEMENTS = 2**22


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


@constant_when_traced
def _device_obstacle(device: Any) -> str:
    return availability.device_obstacle(device)


def obstacle(tensor: Tensor, any_size: bool = False) -> str:
    """Why the dropout of `tensor` stays PyTorch's; empty if it need not."""
    if not (isinstance(tensor, Tensor) and is_on_gpu(tensor)):
        return ""
    is_large, reason = tensor.numel() >= FEWEST_ELEMENTS, _device_obstacle(tensor.device)
    if (
        is_dynamo_compiling()
    ):  # A guard on a dynamic size would add graphs that the stock model does not have.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        is_large = statically_known_true(is_large)
    if reason or is_large or any_size:
        return reason
    return "a GPU tensor of under 2**22 elements does not repay a launch from Python"
