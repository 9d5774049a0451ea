"""From scores to logits, with -inf for whatever is hidden. Softmax and attention share this."""

import math
from typing import Any

from keepbit._cpu.simd.bridge import routine
from keepbit._cpu.simd.lanes import clamp, lanes, lanes_within, max_registers, maximum, minimum, select, splat
from keepbit._cpu.simd.memory import address, load_like, pointer, store
from keepbit._cpu.simd.values import I8, I16, I32, I64, U8, U16, U32
from keepbit._strides.axes import TYPE_CODES

HIDDEN = -math.inf
_INT8, _UINT8, _INT16, _UINT16, _INT32, _UINT32, _UINT64 = (
    TYPE_CODES[dtype] for dtype in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64")
)


@routine
def _read_length(place: int, type_code: int) -> int:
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
    length = pointer(I64, place)[0]
    return 2**63 - 1 if type_code == _UINT64 and length < 0 else length


@routine
def visible_range(call: Any, query: int, length_offset: int, length_type: int, keys: int) -> tuple[int, int]:
    """The start and end that `causal`, `window` and `lengths` leave of a row."""
    end = keys if call.band_high >= keys - query else query + call.band_high + 1  # so that no sum overflows
    if call.lengths != 0:
        end = minimum(end, _read_length(call.lengths + length_offset, length_type))
    end = maximum(end, 0)
    return clamp(query + call.band_low, 0, end), end


@routine
def logits_at(line: Any, at: int, model: Any) -> Any:
    """`line` is (scores, bias, where, caps, scale), with a null pointer for what is absent.

    Caps stand for `where` at a third of the cost. They turn a visible NaN into +inf, which spoils alike.
    """
    scores, bias, where, caps, scale = line
    raw = load_like(scores + at, model)
    logits = raw * scale
    if address(bias) != 0:
        added = load_like(bias + at, model)
        logits = select((raw == HIDDEN) | (added == HIDDEN), HIDDEN, logits + added)
    if address(where) != 0:
        logits = select(load_like(where + at, model) != 0, logits, HIDDEN)
    if address(caps) != 0:
        logits = minimum(logits, load_like(caps + at, model))
    return logits


@routine
def _form_steps(logits: Any, line: Any, start: int, end: int, tops: Any) -> Any:
    at = start
    while at + lanes(tops) <= end:
        step = logits_at(line, at, tops)
        store(logits + at, step)
        tops, at = maximum(step, tops), at + lanes(tops)
    return max_registers(tops), at


@routine
def _form_edge(logits: Any, line: Any, at: int, visible: Any, readable: int, top: Any) -> Any:
    inside = minimum(at, readable - lanes(top))
    shown = lanes_within(top, visible[0] - inside, visible[1] - inside)
    edge = select(shown, logits_at(line, inside, top), HIDDEN)
    if inside < at:
        store(logits + at, splat(HIDDEN, top))
    store(logits + inside, edge)
    return maximum(edge, top)


@routine
def form_logits(logits: Any, line: Any, first: int, start: int, end: int, readable: int) -> Any:
    """Fill `logits` from `first`, a multiple of the lanes, through the vector that holds `end`.

    Only `start` up to `end` can be visible. The line has `readable` elements, at least one vector.
    Return the maximum of each lane, NaN aside.
    """
    (scores, bias, where, caps, scale), at, top = line, first, splat(HIDDEN, logits)
    while at < start:
        top, at = _form_edge(logits, line, at, (start, end), readable, top), at + lanes(top)
    if address(bias) | address(where) == 0:  # a loop of its own, with registers to spare
        plain = scores, pointer(bias, 0), pointer(where, 0), caps, scale
        middle, at = _form_steps(logits, plain, at, end, splat(HIDDEN, logits, 4))
    else:
        middle, at = _form_steps(logits, line, at, end, splat(HIDDEN, logits, 4))
    while at < end:
        top, at = _form_edge(logits, line, at, (start, end), readable, top), at + lanes(top)
    return maximum(middle, top)
