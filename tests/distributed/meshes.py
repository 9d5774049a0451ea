"""Spreading whole tensors over the ranks, and comparing what the pieces give with what the wholes do."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

R = Replicate()


@functools.cache
def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


@functools.cache
def grid():
    return init_device_mesh("cpu", (2, 2) if dist.get_world_size() == 4 else (1, dist.get_world_size()))


class Communications(TorchDispatchMode):
    """The name and bytes of each collective."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in op.namespace and not any(word in op.name() for word in ("wait", "wrap")):
            self.seen.append((op.name().split("::")[1], getattr(args[0], "nbytes", None)))
        return op(*args, **(kwargs or {}))


def spread(tensor, *placements):
    """`tensor`, which all ranks have, as a `DTensor`; with no placements, as it is."""
    if not placements:
        return tensor.detach().requires_grad_(tensor.requires_grad)
    mesh = line() if len(placements) == 1 else grid()
    pieces = distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)
    return pieces.requires_grad_(tensor.requires_grad)


def joined(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def compare(function, wholes, placements, *, exact=False):
    """Outputs and gradients agree, and forward needs no communication. Returns the `DTensor` output."""
    pieces = [spread(whole, *placed) for whole, placed in zip(wholes, placements, strict=True)]
    with Communications() as communications:
        y = function(*pieces)
    assert communications.seen == []
    expected = function(*wholes)
    dy, tolerances = torch.randn_like(expected), {"rtol": 0, "atol": 0} if exact else {}
    assert_close(y.full_tensor(), expected, **tolerances)
    gradients = torch.autograd.grad(y.full_tensor(), [x for x in pieces if x.requires_grad], dy)
    expected_gradients = torch.autograd.grad(expected, [x for x in wholes if x.requires_grad], dy)
    assert_close([joined(gradient) for gradient in gradients], expected_gradients, **tolerances)
    return y
