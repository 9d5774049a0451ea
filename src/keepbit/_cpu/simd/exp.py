"""The exponential of softmax, and the logarithm of its sum."""

import math
import struct
from typing import Any

import numpy as np

from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.lanes import absolute, clamp, fma, leading_zeros, multiply_add, select
from keepbit._cpu.simd.values import F32, F64, I32, I64, Element, Value, as_value

# Exponents count in powers of 4, so that the rate is finite whenever 1 / temperature is.
_LOG4_E, _LOG4_E_LOW = 1.4426950408889634 / 2, 2.0355273740931033e-17 / 2
# 2**f on [-1/2, 1/2], lowest power first. For float32, the minimax fit that gives exactly 1 at 0.
_POWERS_OF_TWO = {
    F32: (1.0, 0.693147004, 0.240222424, 0.0555073395, 0.00967153441, 0.0013264704),
    F64: tuple(math.log(2) ** power / math.factorial(power) for power in range(14)),
}


def _limits(element: Element) -> Any:
    return np.finfo(element.name)


def _rounder(element: Element) -> float:
    """Adding this rounds a small number to halves, and leaves their count in the low bits."""
    return float(0.75 * 2 ** _limits(element).nmant)


def _unit_bias(element: Element) -> float:
    """With this, the low bits are the exponent field of the power of 2."""
    return float(_rounder(element) + (_limits(element).maxexp - 1) / 2)


def _polynomial(value: Value, coefficients: tuple[float, ...]) -> Value:
    result = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(value, result, coefficient)
    return as_value(result)


@traced
def positive_in(number: Any, element: Element) -> Value:
    """A positive float64 in the compute type, kept from rounding to 0 or to infinity."""
    limits = _limits(element.compute)
    normal = float(limits.smallest_normal)
    # NumPy's own smallest subnormal depends on the mode in which it was first asked for.
    value = clamp(as_value(number), normal * float(limits.eps), float(limits.max)).to(element.compute)
    return select(value == 0, normal, value)  # where subnormals are flushed


@traced
def exp_rate(temperature: Any, element: Element) -> tuple[Value, Value]:
    """`log4(e) / temperature` as the sum of two numbers of the compute type."""
    limits, temperature = _limits(element.compute), as_value(temperature)
    exact = _LOG4_E / temperature
    high = positive_in(exact, element)
    low = (fma(-high.to(F64), temperature, _LOG4_E) + _LOG4_E_LOW) / temperature
    return high, select((exact >= float(limits.smallest_normal)) & (exact <= float(limits.max)), low, 0.0).to(
        element.compute
    )


@traced
def exp_origin(top: Value, rate: tuple[Value, Value]) -> tuple[Value, Value, Value]:
    """The (shift, bias, floor) that the exponentials need for logits whose maximum is `top`.

    `logit - top` is rounded, and in a long row that error alone passes 8 units. So a moderate maximum comes
    off the exponent instead, through the bias. A large one is the shift, which is exact for logits near it.
    """
    rounder, top = _rounder(top.element), select(top == -math.inf, 0.0, top)
    moderate = absolute(top * rate[0]) <= 256
    bias = _unit_bias(top.element) - ((select(moderate, top * rate[0], 0.0) + rounder) - rounder)
    return select(moderate, 0.0, top), bias, (rounder - bias) / rate[0]


def _exponential(shifted: Value, bias: Any, high: Any, low: Any = None) -> tuple[Value, Value]:
    """The result, and the rounded exponent from which it was made."""
    element, rounded = shifted.element, fma(shifted, high, bias)
    fraction = fma(shifted, high, bias - rounded)
    if low is not None:
        fraction = fma(shifted, low, fraction)
    power = (rounded.view(I32 if element == F32 else I64) << _limits(element).nmant).view(element)
    powers_of_four = tuple(term * 2**degree for degree, term in enumerate(_POWERS_OF_TWO[element]))
    return _polynomial(fraction, powers_of_four) * power, rounded


@traced
def exp_from(logits: Value, origin: tuple[Any, ...], rate: tuple[Any, Any]) -> Value:
    """`exp((logits - top) / temperature)` times a factor near 1 that depends on `top` alone.

    It gives exactly 0 for -inf and for what underflows, and NaN for NaN.
    """
    result, rounded = _exponential(logits - origin[0], origin[1], *rate)
    return select(rounded <= _rounder(logits.element), 0.0, result)


@traced
def rate_for_rows(rate: tuple[Value, Value], length: Any) -> tuple[tuple[Value, Value], Value]:
    """The rate for rows of `length`, and whether `quick_exp_from` gives the same bits with it.

    The logits that count lie up to log(length) below the maximum, and multiply the rate's error by that. In
    short rows its low part is therefore dropped.
    """
    (high, low), limits = rate, _limits(rate[0].element)
    depth = (64 - leading_zeros(length)).to(high.element) * math.log(2)
    quick = (absolute(low) * depth <= high * float(0.8 * limits.eps)) & (high > float(1e4 / limits.max))
    return (high, select(quick, 0.0, low)), quick


@traced
def quick_exp_from(logits: Value, origin: tuple[Any, ...], rate: tuple[Any, Any]) -> Value:
    """`exp_from` for a shift of 0, in three fewer operations. At the floor, the power of 2 is 0."""
    return _exponential(select(logits < origin[2], origin[2], logits), origin[1], rate[0])[0]


@traced
def exp_below(logits: Value, top: Any) -> Value:
    """`exp(logits - top)` to fewer places, for a `top` that is no smaller than the logits."""
    bias = _unit_bias(logits.element)
    return quick_exp_from(
        logits - top, (0.0, bias, (_rounder(logits.element) - bias) / _LOG4_E), (_LOG4_E, 0.0)
    )


@traced
def log(value: Value) -> Value:
    """For positive, normal float64. It gives exactly 0 at 1."""
    (root_half,) = struct.unpack("q", struct.pack("d", math.sqrt(0.5)))
    exponent = (value.view(I64) - root_half) >> 52
    mantissa = (value.view(I64) - (exponent << 52)).view(F64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(ratio * ratio, tuple(2 / odd for odd in range(1, 23, 2)))
    return multiply_add(exponent.to(I32).to(F64), math.log(2), ratio * series)
