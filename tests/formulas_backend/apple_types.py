"""The types that Apple's GPUs lack."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LACKING = {torch.float64, torch.complex128, torch.uint16, torch.uint32, torch.uint64}


def check_types(operator, values, allowed=()):
    types = {each.dtype for each in tree_leaves(values) if isinstance(each, torch.Tensor)}
    assert not types & LACKING - set(allowed), f"{operator} has {types}"


class OnlyApplesTypes(TorchDispatchMode):
    """Fails on an operator that gives any other, unless the caller's own tensors have it."""

    def __init__(self, tensors):
        super().__init__()
        self.allowed = {each.dtype for each in tensors}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        check_types(operator, result, self.allowed)
        return result
