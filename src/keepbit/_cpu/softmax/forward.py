"""Forward's flow: for each tile it fetches the segments, and hands each to `along` or `across` to sweep."""

from collections.abc import Callable

from keepbit._cpu.logits import read_bound, visible_range
from keepbit._cpu.simd.bridge import routine
from keepbit._cpu.simd.exp import factor_in, positive_in, rate_for_rows
from keepbit._cpu.simd.lanes import compute_type, item_size
from keepbit._cpu.simd.memory import fence, pointer
from keepbit._cpu.simd.values import FLAG, Element
from keepbit._cpu.softmax.across import sweep_across
from keepbit._cpu.softmax.along import sweep_along
from keepbit._cpu.softmax.launch import SoftmaxCall
from keepbit._cpu.softmax.plan import SoftmaxPlan
from keepbit._cpu.softmax.rows import RowState, SegmentPass, reset, row_state
from keepbit._cpu.softmax.tiles import (
    Lines,
    Tile,
    can_stream,
    destination,
    fetch,
    flush,
    lines_ahead,
    tile_at,
    tile_offset,
    tiles_of,
)
from keepbit._cpu.stages import flags_origin, gather_alike, gather_flags, gather_floats
from keepbit._cpu.threads.records import Scratch

# Nothing is rescaled online. A row that fits the scratch takes one pass, of all three sweeps. A longer one
# comes in segments and takes three passes, each of which forms its logits again: sweep 1, sweeps 1 to 2,
# sweeps 1 to 3.
_MAXIMA, _SUMS, _RESULTS = range(3)


@routine
def softmax(plan: SoftmaxPlan, call: SoftmaxCall, chunk: int, scratch: Scratch, element: Element) -> None:
    (first, end), state = tiles_of(plan, chunk), row_state(plan, scratch.own, element)
    for number in range(first, end):
        _start_rows(plan, call, tile_at(plan, number, 0), state)
        run_passes(plan, call, scratch.own, element, number, _sweep)
    fence()


@routine
def run_passes(
    plan: SoftmaxPlan,
    call: SoftmaxCall,
    scratch: int,
    element: Element,
    number: int,
    sweep: Callable[..., None],
) -> None:
    first_goal = _RESULTS if plan.tiling.segment == plan.length else _MAXIMA
    for goal in range(first_goal, _RESULTS + 1):
        for first_column in range(0, plan.length, plan.tiling.segment):
            tile = tile_at(plan, number, first_column)
            sweep(plan, call, scratch, element, _fetch_work(plan, call, scratch, element, tile, goal))


@routine
def _start_rows(plan: SoftmaxPlan, call: SoftmaxCall, tile: Tile, state: RowState) -> None:
    reset(state, tile.rows)
    if plan.limited:
        query, keys = tile_offset(plan.query, tile), plan.length
        start_offset, length_offset = tile_offset(plan.starts, tile), tile_offset(plan.lengths, tile)
        for row in range(tile.rows):
            start = read_bound(call.starts, start_offset, plan.starts.type_code, 0)
            length = read_bound(call.lengths, length_offset, plan.lengths.type_code, keys)
            state.start[row], state.end[row] = visible_range(call, query, start, length, keys)
            query += plan.query.row_stride
            start_offset += plan.starts.row_stride
            length_offset += plan.lengths.row_stride


@routine
def _fetch_work(
    plan: SoftmaxPlan, call: SoftmaxCall, scratch: int, element: Element, tile: Tile, goal: int
) -> SegmentPass:
    buffers, compute = plan.buffers, compute_type(element)
    x_stage, out_stage = pointer(element, scratch + buffers.x), pointer(element, scratch + buffers.out)
    bias_stage, where_stage = pointer(compute, scratch + buffers.bias), pointer(FLAG, scratch + buffers.where)
    out = destination(plan, call.out, tile, out_stage, element)
    where = flags_origin(call.where, plan.where.type_code)
    where_to_prefetch = where if where == call.where else 0  # bits have no address
    return SegmentPass(
        tile=tile,
        x=fetch(plan, plan.x, call.x, tile, element, x_stage, gather_alike),
        bias=fetch(plan, plan.bias, call.bias, tile, element, bias_stage, gather_floats),
        where=fetch(plan, plan.where, where, tile, element, where_stage, gather_flags),
        out=out,
        next_x=lines_ahead(plan.x, call.x, tile, plan.tiling.rows_ahead, x_stage),
        next_where=lines_ahead(plan.where, where_to_prefetch, tile, plan.tiling.rows_ahead, where_stage),
        next_out=lines_ahead(plan.out, call.out, tile, 0, out_stage),
        logits=Lines(pointer(compute, scratch + buffers.logits), plan.tiling.pitch * item_size(compute)),
        ceilings=pointer(compute, scratch + buffers.ceilings),
        state=row_state(plan, scratch, element),
        scale=positive_in(call.scale, element),
        rate=rate_for_rows(call.temperature, call.step, element, plan.length),
        inverse_temperature=factor_in(1.0 / call.temperature, call.step, element),
        group_rows=plan.tiling.group_rows,
        turn_rows=plan.tiling.turn_rows,
        is_log=call.log,
        is_limited=plan.limited,
        adds_to_sum=(goal == _SUMS) | (plan.tiling.segment == plan.length),
        writes_out=goal == _RESULTS,
        streams_out=can_stream(plan, out, tile) & (call.out != call.x) & (call.out != call.bias),
    )


@routine
def _sweep(plan: SoftmaxPlan, call: SoftmaxCall, scratch: int, element: Element, work: SegmentPass) -> None:
    if plan.across:
        sweep_across(work)
    else:
        sweep_along(work)
    if work.writes_out:
        flush(plan, call.out, work.tile, pointer(element, scratch + plan.buffers.out), element)
