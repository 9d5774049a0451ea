"""Which tensors a namesake leaves to PyTorch's own function."""

from typing import Any

import torch

from keepbit.torch._arguments.tensors import uncovered
from keepbit.torch._runtime.backend import why_no_kernel


def left_to_pytorch(name: str, value: Any, has_keywords: bool = False) -> str | None:
    """What `value` is, if so. Where only the formulas could serve, they serve only keepbit's own keywords."""
    kind = uncovered(name, value, any_device=True)
    if kind is not None or has_keywords or value.is_cpu:
        return kind
    if value.is_cuda and not torch.cuda.is_available():  # a fake tensor, traced for another machine
        return None
    return f"a tensor on the {value.device.type} device" if why_no_kernel(value.device) else None
