"""Masked softmax's routines."""

from typing import NamedTuple

from keepbit._contract.masks import Band
from keepbit._contract.scalars import split_temperature
from keepbit._cpu.program import Launch, Routine, make_program
from keepbit._cpu.softmax.plan import plan_softmax
from keepbit._operators.softmax import SoftmaxOptions
from keepbit._strides.axes import Strided, where_layout
from keepbit._strides.tracing import maximum

_NO_LIMIT = 2**63 - 1


class SoftmaxCall(NamedTuple):
    """An absent array has address 0."""

    scale: float
    temperature: float  # with `step`, from `split_temperature`
    step: float
    log: bool
    band_low: int
    band_high: int
    x: int = 0
    out: int = 0
    bias: int = 0
    where: int = 0
    lengths: int = 0
    starts: int = 0


class SoftmaxBackwardCall(NamedTuple):
    scale: float
    temperature: float  # with `step`, from `split_temperature`
    step: float
    log: bool
    accumulate: bool
    y: int = 0
    out: int = 0
    dy: int = 0


FORWARD = Routine("softmax.forward", "softmax", plan_softmax, SoftmaxCall)
BACKWARD = Routine("softmax.backward", "softmax_backward", plan_softmax, SoftmaxBackwardCall)
ROUTINES = (FORWARD, BACKWARD)


def band_limits(band: Band) -> tuple[int, int]:
    """A call's `band_low` and `band_high`."""
    low = -_NO_LIMIT if band.low is None else maximum(band.low, -_NO_LIMIT)
    return low, _NO_LIMIT if band.high is None else band.high


def softmax(
    options: SoftmaxOptions,
    threads: int,
    x: Strided,
    out: Strided,
    where: Strided | None = None,
    lengths: Strided | None = None,
    bias: Strided | None = None,
    starts: Strided | None = None,
) -> Launch:
    banded, where = options.band != Band(), where_layout(where, options.where_shape)
    settings = options.axis, banded, False, False, options.log
    program = make_program(FORWARD, x.dtype, x, out, bias, where, lengths, starts, *settings)
    temperature = split_temperature(options.temperature)
    return Launch(program, SoftmaxCall(options.scale, *temperature, options.log, *band_limits(options.band)))


def softmax_backward(options: SoftmaxOptions, threads: int, dy: Strided, y: Strided, out: Strided) -> Launch:
    program = make_program(BACKWARD, y.dtype, y, out, dy, None, None, None, options.axis, False, True)
    temperature = split_temperature(options.temperature, options.scale)
    return Launch(program, SoftmaxBackwardCall(options.scale, *temperature, options.log, options.accumulate))
