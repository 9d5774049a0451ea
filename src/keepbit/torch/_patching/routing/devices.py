"""The dropout on a GPU that stays PyTorch's, so that `patch` makes no model fail or slow down."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from keepbit.torch._runtime.triton.availability import device_obstacle

# A call from Python, with its seed's draw, takes the host some tens of microseconds more than PyTorch's own.
# Only work on the device hides that, and at 3 TB/s an H100 drops 2**22 float32 elements in 11 us. So below
# this size a model may wait for the host at each dropout, to save under 4 MB of mask.
FEWEST_ELEMENTS = 2**22


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def obstacle(tensor: Tensor, any_size: bool = False) -> str:
    """Why the dropout of `tensor` stays PyTorch's; empty if it need not."""
    if not (isinstance(tensor, Tensor) and is_on_gpu(tensor)):
        return ""
    if is_dynamo_compiling():
        from keepbit.torch._patching.routing import traced_devices

        # With no guard, which on a dynamic size would add graphs that the stock model does not have.
        is_large = traced_devices.statically_known_true(tensor.numel() >= FEWEST_ELEMENTS)
        reason = traced_devices.device_obstacle(tensor.device)
    else:
        is_large, reason = tensor.numel() >= FEWEST_ELEMENTS, device_obstacle(tensor.device)
    if reason or is_large or any_size:
        return reason
    return "a GPU tensor of under 2**22 elements does not repay a launch from Python"
