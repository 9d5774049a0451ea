"""One block of rows against one tile of keys: what it sees, its logits and its dropout mask.

A `block` is (first of the chunk's rows, rows, first key, keys). Its `reach` is the (low, high) of the tile's
keys that any row may see, and starts at a panel.
"""

from typing import Any

from keepbit._cpu.attention.scratch import block_in, keys_in, rows_in
from keepbit._cpu.logits import HIDDEN, form_logits
from keepbit._cpu.philox import decide_words, list_words, no_errand, stream_planes
from keepbit._cpu.products import AS_IS, multiply, panel_width
from keepbit._cpu.simd.bridge import hot_routine, routine
from keepbit._cpu.simd.exp import positive_in
from keepbit._cpu.simd.lanes import any_lane, clamp, item_size, lanes, max_lanes, maximum, minimum, splat
from keepbit._cpu.simd.memory import address, load_like, pointer, store
from keepbit._cpu.simd.values import I64, U32
from keepbit._cpu.stages import gather_flags, gather_floats, is_flag_type, is_float_type


@routine
def row_range(rows: Any, block: Any, row: int) -> tuple[int, int]:
    """Within the tile, what `causal`, `window` and `lengths` leave of one of the block's rows."""
    first, _, first_key, keys = block
    return clamp(rows.start[first + row] - first_key, 0, keys), clamp(
        rows.end[first + row] - first_key, 0, keys
    )


@routine
def _find_lines(
    lines: Any, places: Any, operand: Any, readable: bool, block: Any, stage: Any, gather: Any
) -> None:
    """Point `lines` at each row's piece of a mask or bias: where it lies, or gathered into `stage`."""
    (_, count, first_key, keys), (staged, pitch), stride = block, stage, operand.stride
    for row in range(count):
        source = places[row] + first_key * stride
        if readable and stride == item_size(staged):
            lines[row] = source
        elif row > 0 and places[row] == places[row - 1]:
            lines[row] = lines[row - 1]
        else:
            gather(staged + row * pitch, source, operand.type_code, stride, keys)
            lines[row] = address(staged + row * pitch)


@routine
def _masks_of(call: Any, own: Any, row: int) -> Any:
    bias, where = own.bias_line[row] if call.bias != 0 else 0, own.where_line[row] if call.where != 0 else 0
    return pointer(own.bias, bias), pointer(own.where, where)


@routine
def _shows_any(masks: Any, at: int) -> bool:
    bias, where = masks
    model = splat(0.0, bias)
    shown = model == 0
    if address(bias) != 0:
        shown &= load_like(bias + at, model) != HIDDEN
    if address(where) != 0:
        shown &= load_like(where + at, model) != 0
    return any_lane(shown)


@hot_routine
def find_reach(plan: Any, call: Any, scratch: int, element: Any, block: Any) -> tuple[int, int]:
    rows, own = rows_in(plan.buffers, scratch, element), block_in(plan.buffers, scratch, element)
    (first, count, _, keys), step = block, lanes(element)
    low, high = keys, 0
    for row in range(count):
        start, end = row_range(rows, block, row)
        if start < end:
            low, high = minimum(low, start), maximum(high, end)
    if low >= high or (call.where == 0 and call.bias == 0):
        return low & -panel_width(own.scores), high
    whole_vectors = keys & step - 1 == 0
    if call.where != 0:
        readable, stage = whole_vectors and is_flag_type(plan.where.type_code), (own.where, plan.key_pitch)
        _find_lines(own.where_line, rows.where_at + first, plan.where, readable, block, stage, gather_flags)
    if call.bias != 0:
        readable = whole_vectors and is_float_type(plan.bias.type_code, own.bias)
        _find_lines(
            own.bias_line,
            rows.bias_at + first,
            plan.bias,
            readable,
            block,
            (own.bias, plan.key_pitch),
            gather_floats,
        )
    # Each row is searched only beyond what earlier rows reach, so a dense mask costs next to nothing.
    low, high = keys, 0
    for row in range(count):
        (start, end), masks = row_range(rows, block, row), _masks_of(call, own, row)
        left, right = start & -step, (end - 1) & -step
        while left < minimum(low, end) and not _shows_any(masks, left):
            left += step
        if start < end and left < end:
            while right >= left and right + step > high and not _shows_any(masks, right):
                right -= step
            if right >= left:
                low, high = minimum(low, left), maximum(high, minimum(right + step, end))
    return low & -panel_width(own.scores), high


@routine
def row_span(rows: Any, block: Any, row: int, reach: Any) -> tuple[int, int, int]:
    """A row's first vector, and its range, within the reach. An empty row has all three at the start."""
    (start, end), (low, high) = row_range(rows, block, row), reach
    start, end = maximum(start, low), minimum(end, high)
    if start >= end:
        return low, low, low
    return start & -lanes(rows.top), start, end


@routine
def clear_outside(line: Any, first: int, end: int, reach: Any) -> None:
    """The products read the whole reach, so what a row's own vectors leave of it must be 0."""
    zero, low, high = splat(0.0, line), reach[0], reach[1]
    for at in range(low, first, lanes(line)):
        store(line + at, zero)
    for at in range(end + lanes(line) - 1 & -lanes(line), high, lanes(line)):
        store(line + at, zero)


@hot_routine
def form_block(plan: Any, call: Any, scratch: int, element: Any, block: Any, reach: Any) -> None:
    """Leave logits in `scores`, and each row's maximum in `new_top`."""
    rows, own = rows_in(plan.buffers, scratch, element), block_in(plan.buffers, scratch, element)
    (first, count, _, _), (low, high), pitch = block, reach, plan.key_pitch
    queries = rows.q + first * plan.depth_pitch, plan.depth_pitch
    keys = keys_in(plan.buffers, scratch, element).k_transposed + low, pitch
    multiply(
        (own.scores + low, pitch), queries, keys, count, (high - low, maximum(plan.depth, 1), False), AS_IS
    )
    scale = positive_in(call.scale, element)
    for row in range(count):
        (at, start, end), (bias, where) = row_span(rows, block, row, reach), _masks_of(call, own, row)
        line = own.scores + row * pitch
        own.new_top[row] = max_lanes(
            form_logits(line, (line, bias, where, pointer(line, 0), scale), at, start, end, pitch)
        )


@hot_routine
def draw_block(plan: Any, call: Any, scratch: int, element: Any, block: Any, reach: Any) -> Any:
    """Return the mask words. A row's bit for the tile's key `j` lies at `first_bit[row] + j`."""
    stream = scratch + plan.buffers.stream
    indices, words = pointer(I64, stream + plan.stream.indices), pointer(U32, stream + plan.stream.words)
    if call.threshold == 0:
        return pointer(U32, 0)
    rows, own, listed = rows_in(plan.buffers, scratch, element), block_in(plan.buffers, scratch, element), 0
    for row in range(block[1]):
        at, _, end = row_span(rows, block, row, reach)
        index = rows.index_at[block[0] + row] + block[2] + at
        own.first_bit[row] = 32 * listed + (index & 31) - at
        if at < end:
            listed = list_words(indices, listed, index, end - at)
    decide_words(words, listed, call, plan.stream, stream, no_errand, 0, stream_planes)
    return words
