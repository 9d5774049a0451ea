"""The campaign's calls through `keepbit.torch`, forward and backward, on tensors in the guarded memory."""

import numpy as np
import torch

import keepbit
import keepbit.torch
from tests.cases.tensors import to_array
from tests.stress import calls

STEPS = (1, 1, 1, 2, 3)  # a tensor's axes cannot be reversed


def _adapted(draw_call):
    """Leave out of a NumPy call what PyTorch's function lacks."""

    def adapted(draw):
        name, arguments, judge = draw_call(draw)
        if name == "dropout_add":
            arguments["return_mask"] = False
        return name, calls.without(arguments, "out", "accumulate"), judge

    return adapted


ALL = list(map(_adapted, [calls.dropout, calls.dropout, calls.apply_mask, calls.softmax, calls.attention]))
ALL += [calls.segment_softmax, calls.graph_attention, calls.log_prob, calls.entropy, calls.sample]


def _shared(value):
    if isinstance(value, keepbit.BitMask):
        return keepbit.BitMask(_shared(value.bits), value.shape)
    if not isinstance(value, np.ndarray) or not value.dtype.isnative:
        return value
    if value.dtype.name == "bfloat16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)


def call(draw, name, arguments):
    """Run backward too, and return the forward result as NumPy's front end would."""
    tensors = {key: _shared(value) for key, value in arguments.items()}
    floats = [each for each in tensors.values() if torch.is_tensor(each) and each.is_floating_point()]
    leaves = [tensor.requires_grad_() for tensor in floats if draw.chance(0.7)]
    first = [tensors.pop(key) for key in ("x", "dy") if key in tensors]
    if name == "dropout_add":
        del tensors["return_mask"]
    result = getattr(keepbit.torch, name.replace("dropout_backward", "apply_mask"))(*first, **tensors)
    if name == "attention" and isinstance(result, tuple):
        if result[0].requires_grad:
            gradients = [_shared(draw.data(tuple(each.shape), to_array(each).dtype)) for each in result]
            torch.autograd.grad(result, leaves, gradients, allow_unused=True)
        return tuple(map(to_array, result))
    y, *masks = result if isinstance(result, tuple) else [result]
    if y.requires_grad:
        dy = _shared(draw.data(tuple(y.shape), to_array(y).dtype))
        torch.autograd.grad(y, leaves, dy, allow_unused=True)
    return (to_array(y), keepbit.BitMask(to_array(masks[0].bits), masks[0].shape)) if masks else to_array(y)
