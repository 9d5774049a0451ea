"""A dot product for each edge and head, between the rows of its two nodes."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from keepbit._cpu.graph.nodes import EDGES_AHEAD, Row, first_rows, prefetch_row, source_of, target_of
from keepbit._cpu.graph.plan import EdgeCall, EdgeDotPlan
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.lanes import add_lanes, convert, item_size, minimum, multiply_add, select
from keepbit._cpu.simd.loops import Step, Variable, count_up, exact_runs, if_else, when
from keepbit._cpu.simd.memory import fill_bytes, load_like, pointer, read_fields
from keepbit._cpu.simd.values import Element, Index, Pointer, Scalar, Vector
from keepbit._cpu.threads.records import Scratch


class _Rows(NamedTuple):
    """One edge's, and the arguments that all edges share."""

    query: Row
    value: Row
    channels: Index
    att: Pointer | None
    slope: Scalar

    def factors(self, zeros: Vector, head: Index, channel: Index = 0) -> tuple[Vector, Vector]:
        query, value = (load_like(row.at(head, channel), zeros) for row in (self.query, self.value))
        if self.att is None:
            return query, value
        both = query + value
        return load_like(self.att + (head * self.channels + channel), zeros), select(
            both > 0, both, both * self.slope
        )

    def dot(self, zeros: Vector, head: Index, start: Index, end: Index) -> Scalar:
        sums = Variable(zeros)
        for at in count_up(start, end, zeros.lanes):
            sums.value = multiply_add(*self.factors(zeros, head, at), sums.value)
        return add_lanes(sums.value) if zeros.lanes > 1 else sums.value


@traced
def _score_edges(plan: EdgeDotPlan, call: EdgeCall, first: int, end: int, element: Element) -> None:
    graph, call = read_fields(plan.graph), read_fields(call)
    scores, slope = pointer(element.compute, call.out), convert(call.negative_slope, element)
    values, queries = first_rows(graph, call, element)

    def edges(att: Pointer | None) -> Iterator[tuple[_Rows, Pointer]]:
        """Each good one's rows and scores."""
        for edge in count_up(first, end):
            later = minimum(edge + EDGES_AHEAD, end - 1)
            prefetch_row(graph, values.later(source_of(graph, call, later)).start)
            prefetch_row(graph, queries.later(target_of(graph, call, later)).start)
            source, target = source_of(graph, call, edge), target_of(graph, call, edge)
            rows = _Rows(queries.later(target), values.later(source), graph.channels, att, slope)
            with when((source < graph.sources) & (target < graph.targets)):
                yield rows, scores + edge * graph.heads

    fill_bytes(scores + first * graph.heads, 0, (end - first) * graph.heads * item_size(scores))
    for has_att in if_else(call.att != 0):
        for lanes_are_heads in if_else(graph.channels == 1):
            count = graph.heads if lanes_are_heads else graph.channels
            for zeros, start, stop in exact_runs(element, count, is_dense=graph.is_dense):
                for rows, out in edges(pointer(element, call.att) if has_att else None):
                    if lanes_are_heads:
                        for at in count_up(start, stop, zeros.lanes):
                            Step(at, zeros).store(out, operator.mul(*rows.factors(zeros, at)))
                        continue
                    for head in count_up(0, graph.heads):
                        out[head] += rows.dot(zeros, head, start, stop)


@routine
def edge_dot(plan: EdgeDotPlan, call: EdgeCall, chunk: int, scratch: Scratch, element: Element) -> None:
    first = chunk * plan.chunk_edges
    _score_edges(plan, call, first, minimum(first + plan.chunk_edges, plan.graph.edges), element)
