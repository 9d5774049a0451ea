"""The exponential of softmax, the logarithm of its sum, and the soft cap's tanh."""

import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.lanes import (
    absolute,
    clamp,
    fma,
    leading_zeros,
    maximum,
    minimum,
    multiply_add,
    select,
)
from keepbit._cpu.simd.loops import Variable, if_else, when
from keepbit._cpu.simd.memory import pin
from keepbit._cpu.simd.values import F32, F64, I32, I64, Element, Index, Scalar, Value, Vector, as_value

# Exponents count in powers of 4, so that the rate is finite whenever 1 / temperature is.
_LOG4_E, _LOG4_E_LOW = 1.4426950408889634 / 2, 2.0355273740931033e-17 / 2
# 2**f on [-1/2, 1/2], lowest power first. For float32, the minimax fit that gives exactly 1 at 0.
_POWERS_OF_TWO = {
    F32: (1.0, 0.693147004, 0.240222424, 0.0555073395, 0.00967153441, 0.0013264704),
    F64: tuple(math.log(2) ** power / math.factorial(power) for power in range(14)),
}


class Rate(NamedTuple):
    """`log4(e) / temperature` as `(high + low) * step * step`. See `split_temperature`."""

    high: Value
    low: Value
    step: Value


class Factor(NamedTuple):
    """`rest * step * step`, which may lie outside the compute type. See `split_temperature`."""

    rest: Value
    step: Value


class Origin(NamedTuple):
    """A row's maximum, in the form that the exponentials take it off.

    `logit - row_max` is rounded, and in a long row that error alone passes 8 units. So a moderate maximum
    comes off the exponent instead, through `exponent_bias`. A large one is the `shift`, exact for logits
    near it.
    """

    shift: Value
    exponent_bias: Value
    floor: Value  # the logit whose power of 2 is 0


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
        pin(result)  # or LLVM finishes one register before it starts the next, and each waits on itself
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
def factor_in(rest: Any, step: Any, element: Element) -> Factor:
    return Factor(positive_in(rest, element), as_value(step).to(element.compute))


def if_stepped(step: Value) -> Iterator[Value]:
    """An `if_else` round a loop. Its usual branch gets a constant 1, so the tests inside it compile away."""
    for is_usual in if_else(step == 1):
        yield as_value(1.0).to(step.element) if is_usual else step


def times(values: Value, factor: Factor) -> Value:
    stepped = Variable(values)
    with when(factor.step != 1):
        stepped.value = values * factor.step * factor.step
    return stepped.value * factor.rest


def gap_times(logits: Value, row_max: Value, factor: Factor) -> Value:
    """`(logits - row_max) * factor`. Under a factor below 1 the gap is halved, or it could overflow alone."""
    half = select(factor.rest < 1, as_value(0.5).to(factor.rest.element), 1.0)
    return times(multiply_add(logits, half, row_max * -half), Factor(factor.rest / half, factor.step))


def _stepped_gap(logits: Value, shift: Scalar, step: Value) -> Value:
    """`(logits - shift) * step * step`. A step down comes before the subtraction, which could overflow."""
    gap = Variable(logits - shift)
    with when(step != 1):
        down, up = minimum(step, 1.0), maximum(step, 1.0)
        gap.value = (logits * down - shift * down) * up * step
    return gap.value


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
def rate_for_rows(temperature: Scalar, step: Scalar, element: Element, length: Index) -> Rate:
    """The logits that count lie up to log(length) below the maximum, and multiply the rate's error by that.

    In short rows its low part is therefore dropped.
    """
    (high, low), limits = exp_rate(temperature, element), _limits(element.compute)
    depth = (64 - leading_zeros(length)).to(high.element) * math.log(2)
    is_negligible = (absolute(low) * depth <= high * float(0.8 * limits.eps)) & (as_value(step) == 1)
    return Rate(high, select(is_negligible, 0.0, low), as_value(step).to(element.compute))


def exp_origin(row_max: Value, rate: Rate) -> Origin:
    rounder, row_max = _rounder(row_max.element), select(row_max == -math.inf, 0.0, row_max)
    exponent = _stepped_gap(row_max, 0.0, rate.step) * rate.high
    moderate = absolute(exponent) <= 256
    bias = _unit_bias(row_max.element) - ((select(moderate, exponent, 0.0) + rounder) - rounder)
    return Origin(select(moderate, 0.0, row_max), bias, (rounder - bias) / rate.high)


def _exponential(
    logits: Vector, bias: Scalar, high: Scalar, low: Scalar | None = None
) -> tuple[Vector, Vector]:
    """The result, and the rounded exponent from which it was made."""
    element, rounded = logits.element, fma(logits, high, bias)
    fraction = Variable(fma(logits, high, bias - rounded))
    if low is not None:
        with when(low != 0):
            fraction.value = fma(logits, low, fraction.value)
            pin(fraction.value)  # or LLVM computes it anyway, and selects
    power = (rounded.view(I32 if element == F32 else I64) << _limits(element).nmant).view(element)
    powers_of_four = tuple(term * 2**degree for degree, term in enumerate(_POWERS_OF_TWO[element]))
    # Horner's last step takes in the power, whose product is exact and need not wait for the polynomial.
    slope = _polynomial(fraction.value, powers_of_four[1:])
    return multiply_add(slope, fraction.value * power, power), rounded


def _floored_exponential(
    logits: Vector, floor: Scalar, bias: Scalar, high: Scalar, low: Scalar | None = None
) -> Vector:
    result, _ = _exponential(select(logits < floor, floor, logits), bias, high, low)
    return result


def exp_from(logits: Vector, origin: Origin, rate: Rate) -> Vector:
    """`exp((logits - row_max) / temperature)` times a factor near 1 that depends on `row_max` alone.

    It gives exactly 0 for -inf and for what underflows, and NaN for NaN.
    """
    gap = _stepped_gap(logits, origin.shift, rate.step)
    result, rounded = _exponential(gap, origin.exponent_bias, rate.high, rate.low)
    return select(rounded <= _rounder(logits.element), 0.0, result)


def quick_exp_from(logits: Vector, origin: Origin, rate: Rate) -> Vector:
    """`exp_from` for a shift of 0 and a step of 1, in two fewer operations."""
    return _floored_exponential(logits, origin.floor, origin.exponent_bias, rate.high, rate.low)


@traced
def exp_below(logits: Vector, row_max: Scalar) -> Vector:
    """`exp(logits - row_max)` to fewer places, for a `row_max` that is no smaller than the logits."""
    bias = _unit_bias(logits.element)
    return _floored_exponential(logits - row_max, (_rounder(logits.element) - bias) / _LOG4_E, bias, _LOG4_E)


@traced
def tanh(x: Vector) -> Vector:
    """By way of `exp(2x) - 1`, which keeps its relative error small near 0. NaN gives NaN."""
    element, nmant = x.element, _limits(x.element).nmant
    twice = 2 * select(x > 20, 20.0, select(x < -20, -20.0, x))
    rounder = float(1.5 * 2**nmant + _limits(element).maxexp - 1)  # leaves an exponent field in the low bits
    rounded = fma(twice, 1 / math.log(2), rounder)
    rest = fma(rounded - rounder, -math.log(2), twice)
    series = tuple(1 / math.factorial(power) for power in range(2, 8 if element == F32 else 15))
    small = multiply_add(rest * rest, _polynomial(rest, series), rest)
    power = (rounded.view(I32 if element == F32 else I64) << nmant).view(element)
    exp_less_one = multiply_add(power, small, power - 1)
    return exp_less_one / (exp_less_one + 2)


@traced
def log(value: Value) -> Value:
    """For positive, normal float64. It gives exactly 0 at 1."""
    (root_half,) = struct.unpack("q", struct.pack("d", math.sqrt(0.5)))
    exponent = (value.view(I64) - root_half) >> 52
    mantissa = (value.view(I64) - (exponent << 52)).view(F64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(ratio * ratio, tuple(2 / odd for odd in range(1, 23, 2)))
    return multiply_add(exponent.to(I32).to(F64), math.log(2), ratio * series)
