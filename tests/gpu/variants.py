"""Calls that between them take every compile-time branch of every kernel."""

import itertools
import re
from functools import partial

import torch

from benchmarks import gpu_kernels
from benchmarks._gpu_compile import DRAWN_SEED, compile_launches
from benchmarks.gpu_kernels import meta
from keepbit import Shard
from keepbit._contract.dropout import DropoutOptions, MaskOptions, check_mask_box
from keepbit._contract.masks import Band
from keepbit._gpu.attention.launch import attention, attention_backward
from keepbit._gpu.choice import launch as choice
from keepbit._gpu.dropout.launch import apply_mask, dropout
from keepbit._gpu.floats import compute_type
from keepbit._gpu.softmax.launch import softmax, softmax_backward
from keepbit._operators.attention import AttentionOptions
from keepbit._operators.choice import ChoiceOptions, UniformOptions
from keepbit._operators.softmax import SoftmaxOptions

BITS = meta((9,), torch.uint8)


def _dropout(x, shared_axes=(), shard=None, **addends):
    box = check_mask_box(tuple(x.shape), shared_axes, shard)
    return dropout(DropoutOptions(box, 0.1), x=x, out=torch.empty_like(x), bits=BITS, **addends)


def _softmax(x, axis, log, band=(None, None), where_shape=None, **masks):
    options = SoftmaxOptions(axis, 0.3, 0.7, Band(*band), log, where_shape=where_shape)
    yield from softmax(options, x=x, out=x, **masks)
    yield from softmax_backward(options, dy=x, y=x, out=x)


def _choice(x, where_shape=None, **masks):
    options, rows = ChoiceOptions(0.7, where_shape), x.shape[:-1]
    numbers, stats, u = (meta((*rows, *more), compute_type(x.dtype)) for more in ((), (4,), (2,)))
    index, inputs = meta(rows, torch.int64), {"x": x, **masks}
    results = {"index": index, "log_prob": numbers} if masks else {}
    yield from choice.choice(options, **inputs, **results, entropy=numbers, stats=stats)
    gradients = {"index": index, "dlog_prob": numbers} if masks else {"dentropy": numbers}
    yield from choice.choice_backward(options, **inputs, **gradients, stats=stats, out=x)
    yield from choice.uniform(UniformOptions(rows), u=u.float())
    yield from choice.sample(options, **inputs, u=u.float(), index=index)


def _attention(q, k, dtype, p=0.1, value_size=None, softcap=None, where_shape=None, tf32=False, **masks):
    scores, size = (*q[:-1], k[-2]), value_size or q[-1]
    box, rows = check_mask_box(scores, (), None), meta(scores[:-1], torch.float32)
    options = AttentionOptions(
        scores, 0.3, Band(None, 0), 0, p, box, softcap=softcap, where_shape=where_shape
    )
    q, k, v, out = (meta(shape, dtype) for shape in (q, k, (*k[:-1], size), (*q[:-1], size)))
    arrays = {"q": q, "k": k, "v": v, "out": out, "stats": rows, "tf32": tf32, **masks}
    extras = {"dlse": rows, "dsinks": rows} if "sinks" in masks else {}
    extras |= {"dbias": masks["bias"]} if "bias" in masks else {}
    yield from attention(options, **arrays, lse=extras.get("dlse"))
    yield from attention_backward(options, **arrays, **extras, dy=out, dq=q, dk=k, dv=v)


def _every_option(queries, size, dtype, **options):
    masks = {
        "where": meta((2, 1, queries, 200), torch.bool),
        "bias": meta((4, queries, 200), torch.float32),
        "lengths": meta((2, 1, 1, 1), torch.uint64),
        "starts": meta((2, 1, queries, 1), torch.int32),
        "sinks": meta((1, 4, 1, 1), dtype),
    }
    return _attention((2, 4, queries, size), (2, 2, 200, size), dtype, softcap=2.0, **masks | options)


def _attention_variants():
    half, bfloat, single = torch.float16, torch.bfloat16, torch.float32
    for size, dtype in [(64, bfloat), (128, bfloat), (256, half), (64, single), (128, single)]:
        shape = (2, 4, 512, size)
        yield f"heads of {size}, {dtype}", partial(_attention, shape, shape, dtype)
        yield f"heads of {size}, {dtype}, every option", partial(_every_option, 512, size, dtype)
    yield "TF32", partial(_attention, (4, 512, 128), (4, 512, 128), single, tf32=True)
    yield "no dropout, odd sizes", partial(_attention, (4, 197, 80), (1, 197, 80), half, p=0.0, value_size=33)
    yield "all sizes 1", partial(_attention, (1, 1), (1, 1), half, bias=meta((), half))
    yield "one query of wide heads", partial(_attention, (8, 1, 256), (2, 999, 256), bfloat)
    yield "64-bit indices", partial(_attention, (2**10, 2**16, 64), (2**10, 2**16, 64), bfloat)
    shape, bounds = (4, 512, 64), meta((1, 512, 1), torch.int32)
    yield "packed documents", partial(_attention, shape, shape, bfloat, starts=bounds, lengths=bounds)
    yield "padding", partial(_attention, shape, shape, bfloat, where=meta((4, 1, 512), torch.bool))
    yield "a BitMask", partial(_attention, shape, shape, half, where_shape=(512, 512), where=BITS)
    yield "a bias for each key", partial(_attention, shape, shape, bfloat, bias=meta((512,), bfloat))
    yield "a bias for each query", partial(_attention, shape, shape, half, bias=meta((512, 1), single))


ATTENTION = dict(_attention_variants())


def calls():
    half = meta((99,), torch.float16)
    yield _dropout(meta((64, 4096), torch.bfloat16))
    x = meta((7, 5, 33), torch.float32)
    yield _dropout(x, 1, Shard((2**40, 5, 99), (3, 0, 1)), bias=meta((33,), torch.float16), residual=x)
    yield _dropout(meta((2**17, 2**17 + 1), torch.float64).T)
    yield apply_mask(MaskOptions((99,), 0.1), x=half, bits=BITS, out=half)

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
    yield _choice(meta((3, 700), torch.bfloat16), (3, 700), where=BITS)
    yield _choice(meta((1,), torch.float64))


def _summaries(compiled, target):
    """The name, assembly and binary size of each kernel."""
    assembly, binary = ("amdgcn", "hsaco") if target.startswith("gfx") else ("ptx", "cubin")
    return [(kernel.name, kernel.asm[assembly], len(kernel.asm[binary])) for kernel, _ in compiled]


def compile_all(target):
    """All but attention. The first call's seed is a tensor, and the others' a number."""
    seeds = itertools.chain([DRAWN_SEED], itertools.repeat(2**64 - 1))
    compiled = (compile_launches(call, target, seed) for call, seed in zip(calls(), seeds, strict=False))
    return _summaries(itertools.chain(*compiled), target)


def compile_attention(target, name=None):
    """One of `ATTENTION`, or else a small call that takes all four kernels and most of their branches."""
    launches = ATTENTION[name]() if name else _every_option(16, 16, torch.bfloat16, p=0.0)
    return _summaries(compile_launches(launches, target), target)


def kernels_for_many_values():
    """How many kernels serve calls that differ only in their numbers."""
    x, used = meta((64, 4096), torch.bfloat16), set()
    q, k, stats = meta((16, 16), x.dtype), meta((32, 16), x.dtype), meta((16, 2), torch.float32)
    for number in (1, 16, 2**31, 2**40):
        band, shard = Band(-number, number), Shard((2**41, 4096), (number, 0))
        box = check_mask_box((16, 32), (), shard)
        options = AttentionOptions(
            (16, 32), float(number), band, number, 0.5 / number, box, softcap=1 / number
        )
        launches = (
            *dropout(
                DropoutOptions(check_mask_box((64, 4096), (), shard), 1 / number), x=x, out=x, bits=BITS
            ),
            *softmax(SoftmaxOptions(1, float(number), 1 / number, band), x=x, out=x),
            *attention(options, q=q, k=k, v=k, out=q, stats=stats),
        )
        used |= {kernel.hash for kernel, _ in compile_launches(launches, "sm_90", seed=number)}
    return len(used)


def main_costs():
    wanted = re.compile(r"(dropout|masked softmax, rows of (128|32,768)).*bfloat16")
    return {
        label: gpu_kernels.cost_of(call) for label, call in gpu_kernels.main_calls() if wanted.match(label)
    }


def attention_cost(head_size, kernel):
    return gpu_kernels.tile_cost(gpu_kernels.attention_launches(head_size, gpu_kernels.P)[kernel])
