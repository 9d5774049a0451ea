"""Sums with twice the compute type's digits. On most cards float64 is 64 times as slow as float32."""

from typing import NamedTuple

import triton
import triton.language as tl

from keepbit._gpu.floats import is_finite


class Sum(NamedTuple):
    high: tl.tensor
    low: tl.tensor  # what rounding took from `high`


@triton.jit
def empty_sum(like: tl.tensor) -> Sum:
    return Sum(tl.zeros_like(like), tl.zeros_like(like))


@triton.jit
def _exact_sum(a: tl.tensor, b: tl.tensor) -> Sum:
    high = a + b
    share = high - a
    return Sum(high, tl.where(is_finite(high), (a - (high - share)) + (b - share), 0.0))


@triton.jit
def add_sums(a: Sum, b: Sum) -> Sum:
    both = _exact_sum(a.high, b.high)
    return _exact_sum(both.high, both.low + (a.low + b.low))


@triton.jit
def times(total: Sum, factor: tl.tensor) -> Sum:
    return Sum(total.high * factor, total.low * factor)


@triton.jit
def coarse_parts(values: tl.tensor) -> tl.tensor:
    """Each value, rounded to a unit that lets any of its row's add up exactly. Little is left over."""
    rounder = 4 * tl.sum(tl.abs(values), 1, keep_dims=True)
    rounder = tl.where(is_finite(2 * rounder), rounder, 0.0)
    return (values + rounder) - rounder


@triton.jit
def sum_rows(values: tl.tensor, STORED: tl.constexpr) -> Sum:
    """Its error lies far below the last place of the `STORED` type."""
    if STORED.primitive_bitwidth == 16:
        high = tl.sum(values, 1, keep_dims=True)
        total = Sum(high, tl.zeros_like(high))
    else:
        coarse = coarse_parts(values)
        high, rest = tl.sum(coarse, 1, keep_dims=True), tl.sum(values - coarse, 1, keep_dims=True)
        total = _exact_sum(high, tl.where(is_finite(high), rest, 0.0))
    return total
