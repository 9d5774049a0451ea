"""64-bit unsigned arithmetic on pairs of uint32 arrays, for a host that has no 64-bit integers."""

from typing import Any, NamedTuple

import numpy as np


class Wide(NamedTuple):
    high: Any
    low: Any


def constant(number: int) -> Wide:
    high, low = divmod(number % 2**64, 2**32)
    return Wide(np.uint32(high), np.uint32(low))


def add(a: Wide, b: Wide) -> Wide:
    low = a.low + b.low
    return Wide(a.high + b.high + (low < a.low).astype(np.uint32), low)


def product(a: Any, b: Any) -> Wide:
    """All 64 bits of the product of two words, from products of their halves."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_high * b_low + ((a_low * b_low) >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return Wide(a_high * b_high + (first >> 16) + (second >> 16), a * b)


def multiply(a: Wide, b: Wide) -> Wide:
    high, low = product(a.low, b.low)
    return Wide(high + a.high * b.low + a.low * b.high, low)
