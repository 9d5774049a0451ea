"""Calls that between them take every compile-time branch of every kernel."""

import re
from functools import partial

import torch

from benchmarks import gpu_kernels
from benchmarks._gpu_compile import compile_launches
from benchmarks.gpu_kernels import meta
from keepbit import Shard
from keepbit._contract.dropout import DropoutOptions, MaskOptions, check_mask_box
from keepbit._contract.masks import Band
from keepbit._contract.softmax import SoftmaxOptions
from keepbit._gpu.dropout.launch import apply_mask, dropout
from keepbit._gpu.softmax.launch import softmax, softmax_backward

BITS = meta((9,), torch.uint8)


def _dropout(x, seed, shared_axes=(), shard=None, **addends):
    box = check_mask_box(tuple(x.shape), shared_axes, shard)
    return partial(
        dropout, DropoutOptions(box, 0.1), x=x, seed=seed, out=torch.empty_like(x), bits=BITS, **addends
    )


def _softmax(x, axis, log, band=(None, None), where_shape=None, **masks):
    options = SoftmaxOptions(axis, 0.3, 0.7, Band(*band), log, where_shape=where_shape)

    def both_ways():
        softmax(options, x=x, out=x, **masks)
        softmax_backward(options, dy=x, y=x, out=x)

    return both_ways


def calls():
    seed, half = meta((), torch.int64), meta((99,), torch.float16)
    yield _dropout(meta((64, 4096), torch.bfloat16), seed)
    x = meta((7, 5, 33), torch.float32)
    yield _dropout(x, 1, 1, Shard((2**40, 5, 99), (3, 0, 1)), bias=meta((33,), torch.float16), residual=x)
    yield _dropout(meta((2**17, 2**17 + 1), torch.float64).T, 2**64 - 1)
    yield partial(apply_mask, MaskOptions((99,), 0.1), x=half, bits=BITS, out=half)

    yield _softmax(meta((1,), torch.float16), 0, log=True)
    masks = {"where": meta((2, 1, 197), torch.bool), "lengths": meta((2, 1, 1), torch.uint64)}
    yield _softmax(
        meta((2, 9, 197), torch.float32), 2, False, (-5, 0), **masks, bias=meta((197,), torch.bfloat16)
    )
    yield _softmax(
        meta((3, 20), torch.float16),
        1,
        False,
        where_shape=(3, 20),
        where=BITS,
        starts=meta((3, 1), torch.int8),
    )
    yield _softmax(meta((2**16, 2**16), torch.float64), 0, log=True, where=meta((2**16,), torch.int32))


def compile_all(target):
    """The name, assembly and binary size of each launch's kernel."""
    launches = [launch for call in calls() for launch in compile_launches(call, target)]
    assembly, binary = ("amdgcn", "hsaco") if target.startswith("gfx") else ("ptx", "cubin")
    return [(kernel.name, kernel.asm[assembly], len(kernel.asm[binary])) for kernel, _ in launches]


def kernels_for_many_values():
    """How many kernels serve calls that differ only in their numbers."""
    x, used = meta((64, 4096), torch.bfloat16), set()
    for number in (1, 16, 2**31, 2**40):
        box = check_mask_box((64, 4096), (), Shard((2**41, 4096), (number, 0)))
        options = SoftmaxOptions(1, float(number), 1 / number, Band(-number, number))
        for call in (
            partial(dropout, DropoutOptions(box, 1 / number), x=x, seed=number, out=x, bits=BITS),
            partial(softmax, options, x=x, out=x),
        ):
            used |= {kernel.hash for kernel, _ in compile_launches(call, "sm_90")}
    return len(used)


def main_costs():
    wanted = re.compile(r"(dropout|masked softmax, rows of (128|32,768)).*bfloat16")
    return {
        label: gpu_kernels.cost_of(call) for label, call in gpu_kernels.main_calls() if wanted.match(label)
    }
