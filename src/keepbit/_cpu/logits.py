"""From scores to logits, with -inf for whatever is hidden. Softmax and attention share this."""

import math
from typing import Any

from keepbit._cpu.simd.bridge import routine
from keepbit._cpu.simd.lanes import clamp, lanes, lanes_within, max_registers, maximum, minimum, select, splat
from keepbit._cpu.simd.memory import address, load_like, pointer, store
from keepbit._cpu.simd.values import I8, I16, I32, I64, U8, U16, U32
from keepbit._layout.axes import TYPE_CODES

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
    end = minimum(query + call.band_high + 1, keys)
    if call.lengths != 0:
        end = minimum(end, _read_length(call.lengths + length_offset, length_type))
    end = maximum(end, 0)
    return clamp(query + call.band_low, 0, end), end


@routine
def logits_at(line: Any, at: int, model: Any) -> Any:
    """`line` is (scores, bias, where, scale), with a null pointer for what is absent."""
    scores, bias, where, scale = line
    raw = load_like(scores + at, model)
    logits = raw * scale
    if address(bias) != 0:
        added = load_like(bias + at, model)
        logits = select((raw == HIDDEN) | (added == HIDDEN), HIDDEN, logits + added)
    if address(where) != 0:
        logits = select(load_like(where + at, model) != 0, logits, HIDDEN)
    return logits


@routine
def form_logits(logits: Any, line: Any, first: int, start: int, end: int, readable: int) -> Any:
    """Fill `logits` from `first`, a multiple of the lanes, through the vector that holds `end`.

    Only `start` up to `end` can be visible. The line has `readable` elements, at least one vector.
    Return the maximum of each lane, NaN aside.
    """
    top, wide = splat(HIDDEN, logits), splat(HIDDEN, logits, 4)
    at = first
    while at < end:
        if at >= start and at + lanes(wide) <= end:
            step = logits_at(line, at, wide)
            store(logits + at, step)
            wide = maximum(step, wide)
            at += lanes(wide)
        else:
            inside = minimum(at, readable - lanes(top))
            edge = select(
                lanes_within(top, start - inside, end - inside), logits_at(line, inside, top), HIDDEN
            )
            if inside < at:
                store(logits + at, splat(HIDDEN, top))
            store(logits + inside, edge)
            top = maximum(edge, top)
            at += lanes(top)
    return maximum(max_registers(wide), top)
