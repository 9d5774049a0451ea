"""The launches that choose."""

from collections.abc import Iterator
from typing import Any

import triton
from torch import Tensor

from keepbit._gpu.choice.kernels import choice_backward_kernel, choice_kernel, sample_kernel, uniform_kernel
from keepbit._gpu.exp import split_rate
from keepbit._gpu.launch import Launch
from keepbit._gpu.softmax.rows import STEP_TILE, launch_rows
from keepbit._operators.choice import ChoiceOptions, UniformOptions

_UNIFORM_BLOCK = 128


def _launch(
    kernel: Any, options: ChoiceOptions, tensors: dict[str, Any], **by_row: Tensor | None
) -> Iterator[Launch]:
    x = tensors["x"]
    rate = split_rate(options.temperature, x.dtype)
    return launch_rows(kernel, tensors, x.ndim - 1, STEP_TILE, options.where_shape, by_row, **rate)


def choice(
    options: ChoiceOptions, *, x: Tensor, where: Tensor | None = None, **by_row: Tensor
) -> Iterator[Launch]:
    absent = dict.fromkeys(("index", "log_prob"))
    return _launch(choice_kernel, options, {"x": x, "where": where}, **absent | by_row)


def choice_backward(
    options: ChoiceOptions, *, x: Tensor, where: Tensor | None = None, out: Tensor, **by_row: Tensor
) -> Iterator[Launch]:
    absent = dict.fromkeys(("index", "dlog_prob", "dentropy"))
    return _launch(choice_backward_kernel, options, {"x": x, "where": where, "out": out}, **absent | by_row)


def sample(
    options: ChoiceOptions, *, x: Tensor, where: Tensor | None = None, u: Tensor, index: Tensor
) -> Iterator[Launch]:
    return _launch(sample_kernel, options, {"x": x, "where": where}, u=u, index=index)


def uniform(options: UniformOptions, *, u: Tensor) -> Iterator[Launch]:
    if count := u.numel() // 2:
        yield Launch(
            uniform_kernel, triton.cdiv(count, _UNIFORM_BLOCK), u=u, count=count, BLOCK=_UNIFORM_BLOCK
        )
