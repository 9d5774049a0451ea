"""The CPU `Backend`: tensors become layouts and addresses, and the kernels run on PyTorch's threads."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keepbit._contract.arrays import Shape
from keepbit._contract.attention import AttentionOptions
from keepbit._contract.dropout import MaskBox
from keepbit._contract.softmax import Band, SoftmaxOptions
from keepbit._cpu.attention.launch import attention_call, attention_program
from keepbit._cpu.dropout.launch import DropoutCall, drop_rule, dropout_program
from keepbit._cpu.linear.launch import LinearCall, linear_backward_program, linear_program
from keepbit._cpu.program import PLAN_CACHE_SIZE, Program, run
from keepbit._cpu.softmax.launch import (
    SoftmaxBackwardCall,
    softmax_backward_program,
    softmax_call,
    softmax_program,
)
from keepbit._cpu.threads.teams import framework_team, framework_threads
from keepbit._layout.attention_records import Gradients, Inputs
from keepbit._layout.axes import Strided
from keepbit.torch._openmp import OPENMP
from keepbit.torch._tensors import DTYPE_NAMES


@functools.lru_cache(PLAN_CACHE_SIZE)
def _strided(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Strided:
    return Strided(DTYPE_NAMES[dtype], tuple(shape), tuple(stride * dtype.itemsize for stride in strides))


def _layout(tensor: Tensor | None) -> Any:
    return None if tensor is None else _strided(tensor.dtype, tensor.shape, tensor.stride())


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _seed(seed: int | Tensor) -> int:
    return seed if isinstance(seed, int) else int(seed.item()) % 2**64


def _run(program: Program, call: tuple[Any, ...]) -> None:
    run(program, call, framework_team(torch.get_num_threads(), OPENMP))


def keep_mask(bits: Tensor, box: MaskBox, p: float, seed: int | Tensor) -> None:
    program = dropout_program(None, None, None, None, box.shape, box.whole, True)
    _run(program, DropoutCall(*drop_rule(p), _seed(seed), box.first_index(), bits=bits.data_ptr()))


def dropout(
    x: Tensor,
    out: Tensor,
    bits: Tensor | None,
    box: MaskBox,
    p: float,
    seed: int | Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> None:
    program = dropout_program(
        _layout(x), _layout(out), _layout(bias), _layout(residual), box.shape, box.whole, bits is not None
    )
    addresses = x.data_ptr(), out.data_ptr(), _address(bits), _address(bias), _address(residual)
    _run(program, DropoutCall(*drop_rule(p), _seed(seed), box.first_index(), *addresses))


@functools.lru_cache(PLAN_CACHE_SIZE)
def _contiguous_program(dtype: torch.dtype, count: int, draws: bool, has_bits: bool) -> Program:
    flat = _strided(dtype, torch.Size([count]), (1,))
    return dropout_program(flat, flat, None, None, flat.shape, flat.shape if draws else None, has_bits)


def contiguous_dropout(x: Tensor, out: Tensor, bits: Tensor | None, p: float, seed: int | None) -> None:
    """`dropout` of a contiguous tensor with a whole mask, in few steps. With no seed, `apply_mask`."""
    call = DropoutCall(*drop_rule(p), (seed or 0) % 2**64, 0, x.data_ptr(), out.data_ptr(), _address(bits))
    _run(_contiguous_program(x.dtype, x.numel(), seed is not None, bits is not None), call)


def narrow_linear(x: Tensor, weight: Tensor, y: Tensor, bits: Tensor | None, p: float, seed: int) -> None:
    """`F.linear(dropout(x), weight)` on contiguous float32 tensors, of sizes that pass `is_narrow`."""
    rank, columns = weight.shape
    addresses = x.data_ptr(), weight.data_ptr(), _address(bits), y.data_ptr()
    program = linear_program(x.numel() // columns, columns, rank)
    _run(program, LinearCall(*drop_rule(p), seed % 2**64, *addresses))


def narrow_linear_backward(
    sizes: tuple[int, int, int], p: float, saved: Sequence[Tensor | None], gradients: Sequence[Tensor | None]
) -> None:
    """`saved` is `(x, weight, bits)` and `gradients` `(dy, dx, dweight)`; None is not needed."""
    threads = framework_threads(torch.get_num_threads())
    program = linear_backward_program(*sizes, gradients[2] is not None, threads)
    _run(program, LinearCall(*drop_rule(p), 0, *map(_address, (*saved, None, *gradients))))


def apply_mask(x: Tensor, out: Tensor, bits: Tensor, mask_shape: Shape, p: float) -> None:
    program = dropout_program(_layout(x), _layout(out), None, None, mask_shape, None, True)
    _run(program, DropoutCall(*drop_rule(p), x=x.data_ptr(), out=out.data_ptr(), bits=bits.data_ptr()))


def softmax(
    x: Tensor,
    out: Tensor,
    where: Tensor | None,
    lengths: Tensor | None,
    bias: Tensor | None,
    options: SoftmaxOptions,
    log: bool,
) -> None:
    tensors = x, out, bias, where, lengths
    program = softmax_program(*map(_layout, tensors), options.axis, options.band != Band())
    _run(program, softmax_call(options, log, *map(_address, tensors)))


def softmax_backward(dy: Tensor, y: Tensor, out: Tensor, options: SoftmaxOptions, log: bool) -> None:
    program = softmax_backward_program(_layout(y), _layout(out), _layout(dy), options.axis)
    addresses = y.data_ptr(), out.data_ptr(), dy.data_ptr()
    _run(program, SoftmaxBackwardCall(options.scale, options.temperature, log, False, *addresses))


def _attend(
    inputs: tuple[Tensor | None, ...],
    stats: Tensor,
    gradients: tuple[Tensor | None, ...],
    options: AttentionOptions,
    seed: int | Tensor,
) -> None:
    program = attention_program(
        Inputs._make((*map(_layout, inputs), options.scores, options.box.whole)),
        Gradients._make(map(_layout, gradients)) if gradients else None,
        framework_threads(torch.get_num_threads()),
    )
    _run(program, attention_call(options, _seed(seed), *map(_address, (*inputs, stats, *gradients))))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    where: Tensor | None,
    lengths: Tensor | None,
    bias: Tensor | None,
    options: AttentionOptions,
    seed: int | Tensor,
    out: Tensor,
    stats: Tensor,
) -> None:
    _attend((q, k, v, bias, where, lengths, out), stats, (), options, seed)


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    where: Tensor | None,
    lengths: Tensor | None,
    bias: Tensor | None,
    options: AttentionOptions,
    seed: int | Tensor,
    out: Tensor,
    stats: Tensor,
    dy: Tensor,
    gradients: tuple[Tensor, Tensor, Tensor, Tensor | None],
) -> None:
    _attend((q, k, v, bias, where, lengths, out), stats, (dy, *gradients), options, seed)
