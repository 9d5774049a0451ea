"""Each target's weighted sum of its sources' rows.

With `queries`, it is the gradient of GAT's and GATv2's scores, which `edge_dot` makes with `att`: in place of
a source's row it sums the slope of leaky ReLU at that row plus the target's query.

Three passes sort the edges by target, by counting. Then the items, which are each target followed by its
edges, are cut into equal chunks. A target that lies across chunks leaves a partial sum in each, and a last
pass adds those. Within a chunk, a hub's edges are added in short runs, whose sums are carried into its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

from keepbit._cpu.graph.long_sums import carry
from keepbit._cpu.graph.nodes import EDGES_AHEAD, Row, first_rows, in_range, source_of, target_of
from keepbit._cpu.graph.plan import EdgeCall, EdgeSumPlan
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import convert, item_size, maximum, minimum, multiply_add, select
from keepbit._cpu.simd.loops import Step, count_up, exact_runs, if_else, when
from keepbit._cpu.simd.memory import (
    address,
    fill_bytes,
    load_like,
    pointer,
    prefetch,
    prefetch_like,
    read_fields,
)
from keepbit._cpu.simd.values import I64, Element, Index, Pointer, Vector
from keepbit._cpu.stages import add_run, copy_run
from keepbit._cpu.threads.records import Scratch

_RUN_EDGES = 32  # so many terms, added one by one, are as accurate as a pairwise sum of any number


class _Summing(NamedTuple):
    """One call, and the lists in its shared scratch."""

    plan: EdgeSumPlan
    call: EdgeCall
    element: Element
    counts: Pointer
    offsets: Pointer
    order: Pointer
    partials: Pointer
    width: int  # of a row


class _Edge(NamedTuple):
    weights: Pointer
    value: Row

    def piece(self, head: Index, channel: Index, zeros: Pointer) -> Pointer:
        """A head of weight 0 reads `zeros`. Its value may be NaN, and fetching it is most of the cost."""
        return pointer(
            zeros, select(self.weights[head] != 0, address(self.value.at(head, channel)), address(zeros))
        )


def _edges_of(work: _Summing, part: int) -> tuple[Pointer, Index, Index]:
    """The part's counts, its first edge, and the end of its edges."""
    graph, size = work.plan.graph, work.plan.part_edges
    return work.counts + part * (graph.targets + 1), part * size, minimum((part + 1) * size, graph.edges)


@traced
def _count(work: _Summing, part: int) -> None:
    graph, call = read_fields(work.plan.graph), read_fields(work.call)
    counts, first, end = _edges_of(work, part)
    fill_bytes(counts, 0, 8 * (graph.targets + 1))
    for edge in count_up(first, end):
        counts[target_of(graph, call, edge)] += 1


@traced
def _place(work: _Summing, part: int) -> None:
    graph, call, compute = read_fields(work.plan.graph), read_fields(work.call), work.element.compute
    (places, first, end), entry_bytes = _edges_of(work, part), work.plan.entry_bytes
    for edge in count_up(first, end):
        later_place = places[target_of(graph, call, minimum(edge + 2 * EDGES_AHEAD, end - 1))]
        prefetch(work.order.shifted((later_place + 1) * entry_bytes - 1))
        target = target_of(graph, call, edge)
        place = places[target]
        places[target] = place + 1
        # `order` is written and read within bounds even if another thread changes the index meanwhile.
        entry = work.order.shifted(minimum(place, graph.edges - 1) * entry_bytes)
        entry[0], weights = source_of(graph, call, edge), pointer(compute, call.weights) + edge * graph.heads
        for zeros, start, stop in exact_runs(compute, graph.heads):
            for at in count_up(start, stop, zeros.lanes):
                Step(at, zeros).store(pointer(compute, entry + 1), Step(at, zeros).load(weights))


@routine
def _find_places(work: _Summing) -> None:
    """Bad targets come last, past the end of the last good one's edges."""
    place, rows = 0, work.plan.graph.targets + 1
    for target in range(rows):
        work.offsets[target] = place
        for part in range(work.plan.parts):
            count = work.counts[part * rows + target]
            work.counts[part * rows + target] = place
            place += count


@routine
def _target_at(work: _Summing, item: int) -> int:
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
def _add_edges(work: _Summing, sums: Pointer, zero_row: Pointer, target: int, first: int, end: int) -> None:
    """Those from `first` up to `end` in `order`."""
    graph, call, element = read_fields(work.plan.graph), read_fields(work.call), work.element
    entry_bytes, slope = work.plan.entry_bytes, convert(call.negative_slope, element)
    values, queries = first_rows(graph, call, element)
    query = queries.later(target)

    def edges() -> Iterator[tuple[_Edge, _Edge]]:
        """Each good one, and a later one to prefetch."""
        for place in count_up(first, end):
            later_place = minimum(place + EDGES_AHEAD, graph.edges - 1)
            entries = [work.order.shifted(each * entry_bytes) for each in (place, later_place)]
            with when(in_range(entries[0][0], graph.sources) < graph.sources):
                edge, later = (
                    _Edge(pointer(element.compute, entry + 1), values.later(entry[0])) for entry in entries
                )
                yield edge, later

    def added(step: Step, weight: Vector, terms: Vector, query_piece: Pointer | None) -> Vector:
        if query_piece is not None:
            terms = select(terms + load_like(query_piece, terms) > 0, step.splat(1.0), slope)
        return multiply_add(weight, terms, step.load(sums))

    def add_across_heads(is_slope: bool) -> None:
        for zeros, start, stop in exact_runs(element, graph.heads, is_dense=graph.is_dense):
            for edge, later in edges():
                for at in count_up(start, stop, zeros.lanes):
                    step = Step(at, zeros)
                    prefetch_like(later.value.at(at), zeros)
                    weights = step.load(edge.weights)
                    terms = select(weights != 0, load_like(edge.value.at(at), zeros), 0.0)
                    step.store(sums, added(step, weights, terms, query.at(at) if is_slope else None))

    def add_along_channels(is_slope: bool) -> None:
        for zeros, start, stop in exact_runs(element, graph.channels, wider=(4, 2), is_dense=graph.is_dense):
            for edge, later in edges():
                for at in count_up(start, stop, zeros.lanes):
                    for head in count_up(0, graph.heads):
                        step = Step(head * graph.channels + at, zeros)
                        prefetch_like(later.piece(head, at, zero_row), zeros)
                        terms = load_like(edge.piece(head, at, zero_row), zeros)
                        query_piece = query.at(head, at) if is_slope else None
                        step.store(sums, added(step, step.splat(edge.weights[head]), terms, query_piece))

    for is_slope in if_else(call.queries != 0):
        for lanes_are_heads in if_else(graph.channels == 1):
            (add_across_heads if lanes_are_heads else add_along_channels)(is_slope)


@routine
def _store(work: _Summing, target: int, sums: Pointer) -> None:
    out = pointer(work.element, work.call.out) + target * work.width
    copy_run(out, item_size(out), sums, item_size(sums), work.width)


@hot_routine
def _sum_chunk(work: _Summing, chunk: int, own: Pointer) -> None:
    """`own` has three rows: a target's sums, zeros, and a run's sums."""
    first, end = chunk * work.plan.chunk_items, (chunk + 1) * work.plan.chunk_items
    target, zero_row = _target_at(work, first), pointer(work.element, own + work.width)
    fill_bytes(zero_row, 0, work.width * item_size(zero_row))
    while target < work.plan.graph.targets and work.offsets[target] + target < end:
        first_edge, end_edge = work.offsets[target], work.offsets[target + 1]
        starts_here, ends_here = first_edge + target >= first, end_edge + target < end
        sums = own
        if not (starts_here and ends_here):
            sums = work.partials + (2 * chunk + select(starts_here, 1, 0)) * work.width
        fill_bytes(sums, 0, work.width * item_size(sums))
        first_edge, end_edge = maximum(first_edge, first - target - 1), minimum(end_edge, end - target - 1)
        is_hub, run_sums = end_edge - first_edge > _RUN_EDGES, sums
        if is_hub:
            run_sums = own + 2 * work.width
            fill_bytes(run_sums, 0, work.width * item_size(run_sums))
        while first_edge < end_edge:
            _add_edges(
                work, run_sums, zero_row, target, first_edge, minimum(first_edge + _RUN_EDGES, end_edge)
            )
            first_edge += _RUN_EDGES
            if is_hub:
                carry(sums, run_sums, work.width)
        if starts_here and ends_here:
            _store(work, target, sums)
        target += 1


@routine
def _join_chunks(work: _Summing, chunk: int, own: Pointer) -> None:
    """Finish the target that starts in this chunk and ends in a later one, if there is one."""
    size = work.plan.chunk_items
    target = _target_at(work, (chunk + 1) * size)
    first_item = work.offsets[target] + target
    if target < work.plan.graph.targets and chunk * size <= first_item < (chunk + 1) * size:
        sums, later = work.partials + (2 * chunk + 1) * work.width, chunk + 1
        fill_bytes(own, 0, work.width * item_size(own))
        while later * size <= work.offsets[target + 1] + target:
            add_run(own, work.partials + 2 * later * work.width, 0, work.width)
            carry(sums, own, work.width)
            later += 1
        _store(work, target, sums)


@traced
def _summing(plan: EdgeSumPlan, call: EdgeCall, shared: int, element: Element) -> _Summing:
    lists = plan.lists
    numbers = (pointer(I64, shared + offset) for offset in (lists.counts, lists.offsets, lists.order))
    partials = pointer(element.compute, shared + lists.partials)
    return _Summing._make((plan, call, element, *numbers, partials, plan.graph.heads * plan.graph.channels))


@routine
def edge_sum(plan: EdgeSumPlan, call: EdgeCall, chunk: int, scratch: Scratch, element: Element) -> None:
    work, ends = _summing(plan, call, scratch.shared, element), plan.schedule.pass_ends
    if chunk < ends[0]:
        _count(work, chunk)
    elif chunk < ends[1]:
        _find_places(work)
    elif chunk < ends[2]:
        _place(work, chunk - ends[1])
    elif chunk < ends[3]:
        _sum_chunk(work, chunk - ends[2], pointer(work.partials, scratch.own))
    else:
        _join_chunks(work, chunk - ends[3], pointer(work.partials, scratch.own))
