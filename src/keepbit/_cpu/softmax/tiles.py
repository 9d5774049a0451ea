"""Finding a segment of a tile in each operand.

A `tile` is (index over the outer axes, first row, rows), and a `segment` is (start, count) along the rows.
Lines come as (pointer, bytes from one line to the next).
"""

from typing import Any

from keepbit._cpu.schedule import CACHE_LINE
from keepbit._cpu.simd.bridge import NO, YES, hot_routine, routine
from keepbit._cpu.simd.lanes import divide, item_size, lanes, minimum
from keepbit._cpu.simd.memory import address, fence, pointer, shifted
from keepbit._cpu.stages import copy_run, transpose_square
from keepbit._cpu.walks import offset_of

LINES_AHEAD = 4  # across rows, each line starts a new stream, which the processor cannot foresee


@routine
def for_each_tile(plan: Any, call: Any, chunk: int, scratch: int, element: Any, visit: Any) -> None:
    first, tile_rows = chunk * plan.tiles_in_chunk, plan.tile_rows
    outer, number = divide(first, divide(plan.rows + tile_rows - 1, tile_rows)[0])
    row = number * tile_rows
    for _ in range(minimum(plan.tiles_in_chunk, plan.tiles - first)):
        visit(plan, call, scratch, element, (outer, row, minimum(tile_rows, plan.rows - row)))
        row += tile_rows
        if row >= plan.rows:
            outer, row = outer + 1, 0
    fence()


@routine
def segment_at(plan: Any, start: int) -> tuple[int, int]:
    return start, minimum(plan.segment, plan.length - start)


@routine
def tile_offset(operand: Any, tile: Any) -> int:
    return offset_of(operand.walk, tile[0]) + tile[1] * operand.row_stride


@routine
def extent(plan: Any, tile: Any, segment: Any) -> tuple[int, int]:
    """The number of lines, and the length of each."""
    return (segment[1], tile[2]) if plan.across else (tile[2], segment[1])


@routine
def _is_direct(plan: Any, operand: Any, count: int, element: Any) -> bool:
    """Whether whole vectors stay inside a line. Along a row, the last vector can step back."""
    return operand.direct and (count & (lanes(element) - 1) == 0 if plan.across else count >= lanes(element))


@routine
def _transpose_rows(plan: Any, rows: Any, stage: Any, count: int, element: Any, outward: Any) -> int:
    """Move most of `count` interleaved rows to the stage, or `outward` from it. Return how many.

    A square runs on into the rows that follow, so the last rows are left out, and what it spills into a
    row is stored before the row itself.
    """
    step, length, done = lanes(element), plan.length, 0
    last = (length - 1) & -step
    while (done + step - 1) * length + last + step <= count * length:
        column = last
        while column >= 0:
            outside, inside = (
                (rows + (done * length + column), length),
                (stage + (column * plan.pitch + done), plan.pitch),
            )
            if outward:
                transpose_square(outside, inside, step)
            else:
                transpose_square(inside, outside, step)
            column -= step
        done += step
    return done


@hot_routine
def fetch(plan: Any, operand: Any, source: int, place: Any, stage: Any, gather: Any) -> Any:
    """The lines of `place`, which is (tile, segment, element): where they lie, or gathered into `stage`."""
    if source == 0:
        return pointer(stage, 0), 0
    tile, segment, element = place
    lines, count = extent(plan, tile, segment)
    source += tile_offset(operand, tile) + segment[0] * operand.element_stride
    line_stride = operand.line_stride
    if _is_direct(plan, operand, count, element):
        return pointer(stage, source), line_stride
    done = (
        _transpose_rows(plan, pointer(stage, source), stage, count, element, NO) if operand.interleaved else 0
    )
    source += done * operand.lane_stride
    for line in range(lines if line_stride != 0 else 1):
        own = source + line * line_stride
        gather(stage + (line * plan.pitch + done), own, operand.type_code, operand.lane_stride, count - done)
    return stage, plan.pitch * item_size(stage) if line_stride != 0 else 0


@routine
def destination(plan: Any, out: int, place: Any, scratch: int) -> Any:
    """The lines to write to. `flush` must follow."""
    tile, segment, element = place
    if _is_direct(plan, plan.out, extent(plan, tile, segment)[1], element):
        first = out + tile_offset(plan.out, tile) + segment[0] * plan.out.element_stride
        return pointer(element, first), plan.out.line_stride
    return pointer(element, scratch + plan.buffers.out), plan.pitch * item_size(element)


@routine
def can_stream(plan: Any, lines: Any, count: int) -> bool:
    """Whether a large output's rows of `count` elements are whole cache lines."""
    edges = address(lines[0]) | lines[1] | count * item_size(lines[0])
    return plan.streams_out and plan.out.direct and not plan.across and edges & CACHE_LINE - 1 == 0


@hot_routine
def flush(plan: Any, out: int, place: Any, written: Any) -> None:
    tile, segment, element = place
    lines, count = extent(plan, tile, segment)
    if not _is_direct(plan, plan.out, count, element):
        first = pointer(element, out + tile_offset(plan.out, tile) + segment[0] * plan.out.element_stride)
        done = _transpose_rows(plan, first, written[0], count, element, YES) if plan.out.interleaved else 0
        for line in range(lines):
            own = shifted(first, line * plan.out.line_stride + done * plan.out.lane_stride)
            copy_run(
                own, plan.out.lane_stride, line_of(written, line) + done, item_size(element), count - done
            )


@routine
def line_of(lines: Any, number: int) -> Any:
    return shifted(lines[0], number * lines[1])
