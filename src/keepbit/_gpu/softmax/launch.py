"""Masked softmax's launches."""

from torch import Tensor

from keepbit._contract.arrays import type_name
from keepbit._contract.scalars import fitted_factor
from keepbit._contract.softmax import SoftmaxOptions
from keepbit._gpu.exp import split_rate
from keepbit._gpu.softmax.backward import softmax_backward_kernel
from keepbit._gpu.softmax.forward import softmax_kernel
from keepbit._gpu.softmax.rows import FULL_TILE, launch_rows


def softmax(
    options: SoftmaxOptions,
    *,
    x: Tensor,
    where: Tensor | None = None,
    lengths: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor,
    first_column: int = 0,
) -> None:
    """`first_column` says that `x` begins that far into the rows that `lengths` measures."""
    low, high = options.band
    banded = low is not None or high is not None
    queries, keys = x.shape[-2:] if banded else (0, 0)
    rate_high, rate_low = split_rate(options.temperature, x.dtype)
    # One half-precision operand, loaded as vectors, leaves registers for twice the usual row.
    lean = x.element_size() == 2 and bias is None and x.shape[options.axis] % 16 == 0
    launch_rows(
        softmax_kernel,
        {"x": x, "out": out, "where": where, "lengths": lengths, "bias": bias},
        options.axis,
        capacity=2 * FULL_TILE if lean else FULL_TILE,
        first_column=first_column,
        # Beyond these limits a side hides all or nothing.
        low=-queries if low is None else min(max(low, -queries), keys),
        high=keys if high is None else min(max(high, -queries), keys),
        scale=fitted_factor(options.scale, type_name(x)),
        rate_high=rate_high,
        rate_low=rate_low,
        LOG=options.log,
        BANDED=banded,
    )


def softmax_backward(options: SoftmaxOptions, *, dy: Tensor, y: Tensor, out: Tensor) -> None:
    launch_rows(
        softmax_backward_kernel,
        {"y": y, "dy": dy, "out": out},
        options.axis,
        factor=fitted_factor(options.scale / options.temperature, type_name(y)),
        LOG=options.log,
    )
