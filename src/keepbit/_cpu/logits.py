"""From scores to logits, with -inf for whatever is hidden. Softmax and attention share this."""

import math
from typing import NamedTuple, Protocol

from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.lanes import (
    align_down,
    align_up,
    clamp,
    max_registers,
    maximum,
    minimum,
    select,
    splat,
)
from keepbit._cpu.simd.loops import Step, Variable, if_else, vector_steps, when
from keepbit._cpu.simd.memory import address, pointer
from keepbit._cpu.simd.values import I8, I16, I32, I64, U8, U16, U32, Index, Pointer, Scalar, Vector
from keepbit._strides.axes import TYPE_CODES

HIDDEN = -math.inf
_INT8, _UINT8, _INT16, _UINT16, _INT32, _UINT32, _UINT64 = (
    TYPE_CODES[dtype] for dtype in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64")
)


class Scores(NamedTuple):
    """A line of scores, and what turns them into logits. What is absent is a null pointer."""

    x: Pointer
    bias: Pointer
    where: Pointer
    # In place of `where`, at a third of the cost: +inf and -inf, to take the minimum with. NaN becomes +inf.
    ceilings: Pointer
    scale: Scalar


class Limits(Protocol):
    """The fields of a call that limit its rows."""

    @property
    def band_low(self) -> int: ...
    @property
    def band_high(self) -> int: ...


@routine
def read_bound(array: int, offset: int, type_code: int, default: int) -> int:
    """A row's entry in `lengths` or `starts`, or the default if there is no such array."""
    place = array + offset
    if array == 0:
        return default
    if type_code == _INT32:
        return pointer(I32, place)[0]
    if type_code == _UINT32:
        return pointer(U32, place)[0]
    if type_code == _INT16:
        return pointer(I16, place)[0]
    if type_code == _UINT16:
        return pointer(U16, place)[0]
    if type_code == _INT8:
        return pointer(I8, place)[0]
    if type_code == _UINT8:
        return pointer(U8, place)[0]
    bound = pointer(I64, place)[0]
    return 2**63 - 1 if type_code == _UINT64 and bound < 0 else bound


@routine
def visible_range(call: Limits, query: int, start: int, length: int, keys: int) -> tuple[int, int]:
    """The start and end that `causal`, `window`, `starts` and `lengths` leave of a row."""
    # The band's sides may be as large as an integer is, so they are compared before they are added to.
    end = keys if call.band_high >= keys - query else query + call.band_high + 1
    end = maximum(minimum(end, length), 0)
    if call.band_low > -query:
        start = maximum(start, query + call.band_low)
    return clamp(start, 0, end), end


@traced
def logits_at(scores: Scores, step: Step, nan_as_inf: bool = False) -> Vector:
    """`x * scale + bias`, and -inf where a mask hides it. With `nan_as_inf`, the maximum shows a NaN."""

    def nan_to_inf(logits: Vector) -> Vector:
        return minimum(logits, math.inf) if nan_as_inf else logits

    x = step.load(scores.x)
    logits = Variable(x * scores.scale)
    with when(address(scores.bias) != 0):
        bias = step.load(scores.bias)
        logits.value = select((x == HIDDEN) | (bias == HIDDEN), HIDDEN, logits.value + bias)
    for has_where in if_else(address(scores.where) != 0):
        if has_where:
            logits.value = select(step.load(scores.where) != 0, nan_to_inf(logits.value), HIDDEN)
        else:
            for has_ceilings in if_else(address(scores.ceilings) != 0):
                logits.value = (
                    minimum(logits.value, step.load(scores.ceilings))
                    if has_ceilings
                    else nan_to_inf(logits.value)
                )
    return logits.value


@traced
def form_logits(
    logits: Pointer, scores: Scores, aligned_start: Index, start: Index, end: Index, readable: Index
) -> Vector:
    """Fill `logits` from `aligned_start`, a multiple of the lanes, through the vector that holds `end`.

    Only `start` up to `end` can be visible. The scores have `readable` elements, at least one vector.
    Return the maximum of each lane. A visible NaN counts as +inf.
    """
    hidden = splat(HIDDEN, logits)
    lane_max = Variable(hidden)

    def keep(step: Step, values: Vector) -> None:
        step.store(logits, values)
        lane_max.value = maximum(max_registers(values), lane_max.value)

    def form_edge(step: Step) -> None:
        inside = Step(minimum(step.at, readable - hidden.lanes), hidden)
        step.store(logits, hidden)
        values = logits_at(scores, inside, nan_as_inf=True)
        keep(inside, select(inside.within(start, end), values, HIDDEN))

    whole_start = maximum(aligned_start, align_up(start, hidden.lanes))
    whole_end = maximum(whole_start, align_down(end, hidden.lanes))
    for step in vector_steps(logits, aligned_start, whole_start, registers=1):
        form_edge(step)
    for step in vector_steps(logits, whole_start, whole_end):
        keep(step, logits_at(scores, step, nan_as_inf=True))
    with when(whole_end < end):
        form_edge(Step(whole_end, hidden))
    return lane_max.value
