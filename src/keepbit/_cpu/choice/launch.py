"""The routines that choose."""

import math
from functools import partial
from typing import NamedTuple

from keepbit._contract.scalars import split_temperature
from keepbit._cpu.program import Launch, Routine, make_program
from keepbit._cpu.records import Unsigned
from keepbit._cpu.schedule import Schedule, schedule
from keepbit._cpu.softmax.plan import plan_softmax
from keepbit._operators.choice import ChoiceOptions, UniformOptions
from keepbit._strides.axes import Strided, ceil_div, type_code, where_layout

UNIFORM_CHUNK = 2**12  # rows; a whole number of the stream's words


class ChoiceCall(NamedTuple):
    """An absent array has address 0."""

    temperature: float  # with `step`, from `split_temperature`
    step: float
    index_type: int
    log: bool  # the sweeps leave logits in scratch, not weights
    x: int = 0
    where: int = 0
    index: int = 0  # type: ignore[assignment]  # tuples have a method of this name
    u: int = 0
    log_prob: int = 0
    entropy: int = 0
    stats: int = 0
    dlog_prob: int = 0
    dentropy: int = 0
    out: int = 0
    # Softmax's sweeps read these too.
    scale: float = 1.0
    bias: int = 0


class UniformCall(NamedTuple):
    seed: Unsigned = 0
    u: int = 0


class UniformPlan(NamedTuple):
    schedule: Schedule
    rows: int


def plan_uniform(rows: int) -> UniformPlan:
    return UniformPlan(schedule([ceil_div(rows, UNIFORM_CHUNK)], 0), rows)


FORWARD = Routine("choice.forward", "choice", plan_softmax, ChoiceCall)
BACKWARD = Routine("choice.backward", "choice_backward", plan_softmax, ChoiceCall)
SAMPLE = Routine("choice.sample", "sample", plan_softmax, ChoiceCall)
UNIFORM = Routine("choice.uniform", "uniform", plan_uniform, UniformCall, ("float32",))
ROUTINES = (FORWARD, BACKWARD, SAMPLE, UNIFORM)


def _launch(routine: Routine, options: ChoiceOptions, threads: int, x: Strided, **arrays: Strided) -> Launch:
    where, out = where_layout(arrays.get("where"), options.where_shape), arrays.get("out", x)
    settings = len(x.shape) - 1, False, routine is BACKWARD, True
    program = make_program(routine, x.dtype, x, out, None, where, None, None, *settings)
    temperature = split_temperature(options.temperature)
    return Launch(program, ChoiceCall(*temperature, type_code(arrays.get("index")), routine is FORWARD))


choice, choice_backward, sample = (partial(_launch, routine) for routine in (FORWARD, BACKWARD, SAMPLE))


def uniform(options: UniformOptions, threads: int, **arrays: Strided) -> Launch:
    return Launch(make_program(UNIFORM, "float32", math.prod(options.rows)), UniformCall())
