"""`exp((logit - row_max) / temperature)` to about one unit in the last place.

A row of one peak over a long constant rest repeats one rounding error in every term of its sum, and an
error in the exponent grows with the exponent. So the exponent is carried in two parts, and float32 does
not use the hardware's `exp2`, which may be 2 units off.
"""

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from keepbit._contract.scalars import split_temperature
from keepbit._gpu.floats import LOG2_E, compute_type, from_pattern, to_pattern

_LN2_HIGH = tl.constexpr(355 / 512)  # few enough digits for exact products
_LN2_LOW = tl.constexpr(math.log(2) - 355 / 512)
_ROUNDER = tl.constexpr(1.5 * 2**23 + 127)  # a sum with this has a biased exponent in its lowest bits
_TAYLOR = tl.constexpr(tuple(1 / math.factorial(power) for power in range(7, -1, -1)))

RATE_PARAMETERS = ["rate_high", "rate_low"]  # for `do_not_specialize`


class Rate(NamedTuple):
    """`1 / temperature` as `(high + low) * step * step`. `high` has half of the compute type's digits.

    `step` is `split_temperature`'s. It is compiled in, so the usual step of 1 costs nothing.
    """

    high: tl.tensor
    low: tl.tensor
    step: tl.tensor


@functools.lru_cache(maxsize=64)
def split_rate(temperature: float, dtype: torch.dtype) -> dict[str, Any]:
    """`launch_rows`'s arguments for a `Rate`, which is held above 0 and finite so that no product is NaN."""
    info, (temperature, step) = torch.finfo(compute_type(dtype)), split_temperature(temperature)
    rate = min(max(1 / Fraction(temperature), Fraction(info.tiny * info.eps)), Fraction(info.max))
    digits = 26 if dtype == torch.float64 else 12
    mantissa, exponent = math.frexp(rate)
    high = math.ldexp(math.floor(mantissa * 2**digits), exponent - digits)
    low = float(rate - Fraction(high))
    return {"rate_high": to_pattern(high, dtype), "rate_low": to_pattern(low, dtype), "step": step}


@triton.jit
def make_rate(high: tl.tensor, low: tl.tensor, FORM: tl.constexpr) -> Rate:
    COMPUTE: tl.constexpr = FORM.compute
    return Rate(from_pattern(high, COMPUTE), from_pattern(low, COMPUTE), tl.full((), FORM.step, COMPUTE))


@triton.jit
def times_rate(values: tl.tensor, rate: Rate) -> tl.tensor:
    return values * rate.step * rate.step * (rate.high + rate.low)


@triton.jit
def exponent_below(logits: tl.tensor, row_max: tl.tensor, rate: Rate) -> tl.tensor:
    """`(logits - row_max) / temperature`. Under a rate below 1 the gap is halved, or it could overflow."""
    half = tl.where(rate.high < 1, 0.5, 1.0).to(logits.dtype)
    gap = tl.fma(logits, half, row_max * -half)
    return gap * rate.step * rate.step * ((rate.high + rate.low) / half)


@triton.jit
def _upper_half(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.float64:
        pattern = values.to(tl.int64, bitcast=True) & -(2**27)
    else:
        pattern = values.to(tl.int32, bitcast=True) & -(2**12)
    return pattern.to(values.dtype, bitcast=True)


@triton.jit
def _exp_float32(head: tl.tensor, tail: tl.tensor) -> tl.tensor:
    biased = tl.fma(head + tail, LOG2_E, _ROUNDER)
    power = biased - _ROUNDER
    fraction = tl.fma(power, -_LN2_HIGH, head) + tl.fma(power, -_LN2_LOW, tail)
    series = tl.full(head.shape, _TAYLOR[0], tl.float32)
    for term in tl.static_range(1, 8):
        series = tl.fma(series, fraction, _TAYLOR[term])
    two_to_power = (biased.to(tl.uint32, bitcast=True) << 23).to(tl.float32, bitcast=True)
    return tl.where(head < -87.0, 0.0, series * two_to_power)


@triton.jit
def _exp_float64(head: tl.tensor, tail: tl.tensor) -> tl.tensor:
    exponent = head + tail
    value = tl.exp(exponent)
    return tl.where(head < -746.0, 0.0, tl.fma(value, (head - exponent) + tail, value))


@triton.jit
def exp_below(logits: tl.tensor, row_max: tl.tensor, rate: Rate, STORED: tl.constexpr) -> tl.tensor:
    """Exactly 1 at the maximum, 0 for -inf, and NaN for NaN and +inf. `row_max` is above -inf."""
    if STORED.primitive_bitwidth == 16:
        weights = tl.exp(exponent_below(logits, row_max, rate))
    else:
        # A step down comes before the subtraction, which could overflow.
        down, up = tl.minimum(rate.step, 1.0), tl.maximum(rate.step, 1.0)
        logits, row_max = logits * down, row_max * down
        gap = logits - row_max
        # What rounding took from the gap. Of two numbers whose sum is not above 0, the lower is the larger.
        lost = tl.maximum(logits, -row_max) - (gap - tl.minimum(logits, -row_max))
        gap, lost = gap * up * rate.step, lost * up * rate.step
        gap_high = _upper_half(gap)
        head = gap_high * rate.high  # exact
        tail = tl.fma((gap - gap_high) + lost, rate.high + rate.low, gap_high * rate.low)
        weights = _exp_float64(head, tail) if STORED.is_fp64() else _exp_float32(head, tail)
    return weights
