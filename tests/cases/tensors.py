"""Between the cases' NumPy arrays and PyTorch's tensors."""

import numpy as np
import torch

from keepbit import BitMask
from tests.reference import BFLOAT16


def to_tensor(value, device="cpu"):
    """Copy an array to a tensor with the same strides, bar their signs. Anything else passes through."""
    if isinstance(value, BitMask) and isinstance(value.bits, np.ndarray):
        return BitMask(to_tensor(value.bits, device), value.shape)
    if not isinstance(value, np.ndarray):
        return value
    dense = torch.from_numpy(value.flatten().view(np.uint8)) if value.size else torch.empty(0)
    dense = dense.view(getattr(torch, value.dtype.name)).reshape(value.shape)
    strides = [abs(stride) // value.itemsize for stride in value.strides]
    tensor = torch.empty_strided(value.shape, strides, dtype=dense.dtype, device=device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    tensor[distinct] = dense[distinct].to(device)
    return tensor


def to_tensors(arguments, device="cpu"):
    """A case's arguments for `keepbit.torch`, whose first argument is best passed by position."""
    return {name: to_tensor(value, device) for name, value in arguments.items()}


def to_array(tensor):
    tensor = tensor.detach().cpu()
    return (
        tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )
