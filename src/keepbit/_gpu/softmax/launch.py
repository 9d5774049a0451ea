"""Masked softmax's launches."""

from collections.abc import Iterator

from torch import Tensor

from keepbit._contract.arrays import type_name
from keepbit._contract.masks import Band
from keepbit._contract.scalars import fitted_factor, split_temperature
from keepbit._gpu.exp import split_rate
from keepbit._gpu.floats import to_pattern
from keepbit._gpu.launch import Launch
from keepbit._gpu.softmax.backward import softmax_backward_kernel
from keepbit._gpu.softmax.forward import softmax_kernel
from keepbit._gpu.softmax.rows import FULL_TILE, launch_rows
from keepbit._gpu.visibility import band_limits
from keepbit._operators.softmax import SoftmaxOptions


def softmax(
    options: SoftmaxOptions,
    *,
    x: Tensor,
    where: Tensor | None = None,
    lengths: Tensor | None = None,
    bias: Tensor | None = None,
    starts: Tensor | None = None,
    out: Tensor,
) -> Iterator[Launch]:
    banded = options.band != Band()
    queries, keys = x.shape[-2:] if banded else (0, 0)
    low, high = band_limits(options.band, queries, keys)
    # One half-precision operand, loaded as vectors, leaves registers for twice the usual row.
    lean = x.element_size() == 2 and bias is None and x.shape[options.axis] % 16 == 0
    return launch_rows(
        softmax_kernel,
        {"x": x, "out": out, "where": where, "lengths": lengths, "starts": starts, "bias": bias},
        options.axis,
        capacity=2 * FULL_TILE if lean else FULL_TILE,
        where_shape=options.where_shape,
        low=low,
        high=high,
        scale=to_pattern(fitted_factor(options.scale, type_name(x)), x.dtype),
        **split_rate(options.temperature, x.dtype),
        log=options.log,
        banded=banded,
    )


def softmax_backward(options: SoftmaxOptions, *, dy: Tensor, y: Tensor, out: Tensor) -> Iterator[Launch]:
    temperature, step = split_temperature(options.temperature, options.scale)
    factor = to_pattern(fitted_factor(options.scale / temperature, type_name(y)), y.dtype)
    tensors: dict[str, Tensor | None] = {"y": y, "dy": dy, "out": out}
    return launch_rows(
        softmax_backward_kernel, tensors, options.axis, factor=factor, step=step, log=options.log
    )
