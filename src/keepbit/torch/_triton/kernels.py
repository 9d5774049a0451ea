"""Which launches, or which formulas, serve each kernel on the GPU."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from keepbit._contract.kernel import Kernel
from keepbit._gpu import OPERATORS
from keepbit._gpu.attention.plan import is_fused
from keepbit.torch._triton import blocks
from keepbit.torch._triton.binding import Run, bind


def allows_tf32() -> bool:
    # Of AMD's devices only one has TF32, and Triton refuses it for the others.
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and torch.version.hip is None


def bind_kernel(kernel: Kernel, options: Any, arrays: Mapping[str, Tensor]) -> Run:
    if kernel.operator not in OPERATORS:
        raise NotImplementedError(f"{kernel.name} has no GPU kernel")
    plan = partial(getattr(OPERATORS[kernel.operator], kernel.name), options)
    if kernel.operator != "attention":
        return bind(plan, arrays)
    if not is_fused(options, arrays):
        by_blocks, names = partial(getattr(blocks, kernel.name), options), tuple(arrays)
        return lambda seed, *tensors: by_blocks(seed=seed, **dict(zip(names, tensors, strict=True)))
    if arrays["q"].dtype != torch.float32:
        return bind(plan, arrays)
    # The setting may change between two calls of one signature.
    exact, rounded = (bind(partial(plan, tf32=tf32), arrays) for tf32 in (False, True))
    return lambda *given: (rounded if allows_tf32() else exact)(*given)
