"""Each target's weighted sum of its sources' rows.

Three passes sort the edges by target, by counting. Then the items, which are each target followed by its
edges, are cut into equal chunks. A target that lies across chunks leaves a partial sum in each, and a last
pass adds those.
"""

from collections.abc import Iterator
from typing import NamedTuple

from keepbit._cpu.graph.nodes import EDGES_AHEAD, in_range, prefetch_row, row_at, source_of, target_of
from keepbit._cpu.graph.plan import EdgeCall, EdgeSumPlan
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import convert, item_size, maximum, minimum, multiply_add, select, splat
from keepbit._cpu.simd.loops import Step, count_up, either, exact_runs, when
from keepbit._cpu.simd.memory import fill_bytes, pointer, prefetch, read_fields
from keepbit._cpu.simd.values import I64, Element, Pointer, Vector
from keepbit._cpu.stages import add_run, copy_run
from keepbit._cpu.threads.records import Scratch


class _Work(NamedTuple):
    plan: EdgeSumPlan
    call: EdgeCall
    element: Element
    counts: Pointer
    offsets: Pointer
    order: Pointer
    partials: Pointer
    width: int  # of a row


@routine
def _count_or_place(work: _Work, part: int, places: bool) -> None:
    plan, graph = work.plan, work.plan.graph
    counts = work.counts + part * (graph.targets + 1)
    if not places:
        fill_bytes(counts, 0, 8 * (graph.targets + 1))
    for edge in range(part * plan.part_edges, minimum((part + 1) * plan.part_edges, graph.edges)):
        target = target_of(graph, work.call, edge)
        place = counts[target]
        counts[target] = place + 1
        if places:
            # `order` is written and read within bounds even if another thread changes the index meanwhile.
            entry = work.order + 2 * minimum(place, graph.edges - 1)
            entry[0], entry[1] = edge, source_of(graph, work.call, edge)


@routine
def _find_places(work: _Work) -> None:
    """Bad targets come last, past the end of the last good one's edges."""
    place, rows = 0, work.plan.graph.targets + 1
    for target in range(rows):
        work.offsets[target] = place
        for part in range(work.plan.parts):
            count = work.counts[part * rows + target]
            work.counts[part * rows + target] = place
            place += count


@routine
def _target_at(work: _Work, item: int) -> int:
    """The target that the item is, or is an edge of. Past them all, their number."""
    low, high = 0, work.plan.graph.targets
    while low < high:
        middle = (low + high + 1) >> 1
        if work.offsets[middle] + middle <= item:
            low = middle
        else:
            high = middle - 1
    return low


@traced
def _add_edges(work: _Work, sums: Pointer, target: int, first: int, end: int) -> None:
    """Those from `first` up to `end` in `order`."""
    graph, call, element = read_fields(work.plan.graph), read_fields(work.call), work.element
    last, slope = graph.edges - 1, convert(call.negative_slope, element)
    weights, query = pointer(element.compute, call.weights), row_at(graph, element, call.queries, target)

    def edges() -> Iterator[tuple[Pointer, Pointer]]:
        """Each good one's weights and value."""
        for place in count_up(first, end):
            entry, later = work.order + 2 * place, work.order + 2 * minimum(place + EDGES_AHEAD, last)
            prefetch(weights + later[0] * graph.heads)
            prefetch_row(graph, row_at(graph, element, call.values, later[1]))
            edge, source = in_range(entry[0], last), in_range(entry[1], graph.sources)
            with when(source < graph.sources):
                yield weights + edge * graph.heads, row_at(graph, element, call.values, source)

    def add(step: Step, weight: Vector, value: Pointer, is_slope: bool) -> None:
        terms, so_far = step.load(value), step.load(sums)
        if is_slope:
            terms = select(terms + step.load(query) > 0, step.splat(1.0), slope)
        # A hidden or dropped edge has weight 0, but its value may be NaN.
        step.store(sums, select(weight != 0, multiply_add(weight, terms, so_far), so_far))

    for is_slope in either(call.queries != 0):
        for lanes_are_heads in either(graph.channels == 1):
            for zeros, start, stop in exact_runs(element, graph.heads if lanes_are_heads else graph.channels):
                for own_weights, value in edges():
                    if lanes_are_heads:
                        for at in count_up(start, stop, zeros.lanes):
                            add(Step(at, zeros), Step(at, zeros).load(own_weights), value, is_slope)
                        continue
                    for at in count_up(start, stop, zeros.lanes):
                        for head in count_up(0, graph.heads):
                            step = Step(head * graph.channels + at, zeros)
                            add(step, splat(own_weights[head], zeros), value, is_slope)


@routine
def _store(work: _Work, target: int, sums: Pointer) -> None:
    out = row_at(work.plan.graph, work.element, work.call.out, target)
    copy_run(out, item_size(out), sums, item_size(sums), work.width)


@hot_routine
def _sum_chunk(work: _Work, chunk: int, own: Pointer) -> None:
    first, end = chunk * work.plan.chunk_items, (chunk + 1) * work.plan.chunk_items
    target = _target_at(work, first)
    while target < work.plan.graph.targets and work.offsets[target] + target < end:
        first_edge, end_edge = work.offsets[target], work.offsets[target + 1]
        starts_here, ends_here = first_edge + target >= first, end_edge + target < end
        sums = own
        if not (starts_here and ends_here):
            sums = work.partials + (2 * chunk + select(starts_here, 1, 0)) * work.width
        fill_bytes(sums, 0, work.width * item_size(sums))
        _add_edges(
            work, sums, target, maximum(first_edge, first - target - 1), minimum(end_edge, end - target - 1)
        )
        if starts_here and ends_here:
            _store(work, target, sums)
        target += 1


@routine
def _join_chunks(work: _Work, chunk: int) -> None:
    """Finish the target that starts in this chunk and ends in a later one, if there is one."""
    size = work.plan.chunk_items
    target = _target_at(work, (chunk + 1) * size)
    first_item = work.offsets[target] + target
    if target < work.plan.graph.targets and chunk * size <= first_item < (chunk + 1) * size:
        sums, later = work.partials + (2 * chunk + 1) * work.width, chunk + 1
        while later * size <= work.offsets[target + 1] + target:
            add_run(sums, work.partials + 2 * later * work.width, 0, work.width)
            later += 1
        _store(work, target, sums)


@traced
def _work_on(plan: EdgeSumPlan, call: EdgeCall, shared: int, element: Element) -> _Work:
    lists = plan.lists
    numbers = (pointer(I64, shared + offset) for offset in (lists.counts, lists.offsets, lists.order))
    partials = pointer(element.compute, shared + lists.partials)
    return _Work._make((plan, call, element, *numbers, partials, plan.graph.heads * plan.graph.channels))


@routine
def edge_sum(plan: EdgeSumPlan, call: EdgeCall, chunk: int, scratch: Scratch, element: Element) -> None:
    work, ends = _work_on(plan, call, scratch.shared, element), plan.schedule.pass_ends
    if chunk == ends[0]:
        _find_places(work)
    elif chunk < ends[2]:
        _count_or_place(work, chunk if chunk < ends[0] else chunk - ends[1], chunk > ends[0])
    elif chunk < ends[3]:
        _sum_chunk(work, chunk - ends[2], pointer(work.partials, scratch.own))
    else:
        _join_chunks(work, chunk - ends[3])
