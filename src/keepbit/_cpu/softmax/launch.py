"""Masked softmax's programs and calls."""

import functools
from typing import NamedTuple

from keepbit._contract.softmax import Band, SoftmaxOptions
from keepbit._cpu.program import PLAN_CACHE_SIZE, Program, make_program
from keepbit._layout.axes import Strided
from keepbit._layout.softmax import plan_softmax

_NO_LIMIT = 2**63 - 1


class SoftmaxCall(NamedTuple):
    """An absent array has address 0."""

    scale: float
    temperature: float
    log: bool
    band_low: int
    band_high: int
    x: int = 0
    out: int = 0
    bias: int = 0
    where: int = 0
    lengths: int = 0


class SoftmaxBackwardCall(NamedTuple):
    scale: float
    temperature: float
    log: bool
    accumulate: bool
    y: int = 0
    out: int = 0
    dy: int = 0


def band_limits(band: Band) -> tuple[int, int]:
    """A call's `band_low` and `band_high`."""
    return -_NO_LIMIT if band.low is None else max(
        band.low, -_NO_LIMIT
    ), _NO_LIMIT if band.high is None else band.high


def softmax_call(options: SoftmaxOptions, log: bool, *addresses: int) -> SoftmaxCall:
    return SoftmaxCall(options.scale, options.temperature, log, *band_limits(options.band), *addresses)


@functools.lru_cache(PLAN_CACHE_SIZE)
def softmax_program(
    x: Strided,
    out: Strided,
    bias: Strided | None,
    where: Strided | None,
    lengths: Strided | None,
    axis: int,
    banded: bool,
) -> Program:
    """`lengths` has its aligned shape, and `banded` says that the call's band has a limit."""
    plan = plan_softmax(x, out, bias, where, lengths, axis, banded, backward=False)
    return make_program("softmax.forward", "softmax", x.dtype, plan, SoftmaxCall)


@functools.lru_cache(PLAN_CACHE_SIZE)
def softmax_backward_program(y: Strided, out: Strided, dy: Strided, axis: int) -> Program:
    plan = plan_softmax(y, out, dy, None, None, axis, banded=False, backward=True)
    return make_program("softmax.backward", "softmax_backward", y.dtype, plan, SoftmaxBackwardCall)
