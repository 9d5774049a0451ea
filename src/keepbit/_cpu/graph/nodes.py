"""Reading an index that may be out of range, and finding the row that it names."""

from typing import NamedTuple

from keepbit._cpu.graph.plan import EdgeCall, Graph, RowStrides
from keepbit._cpu.schedule import CACHE_LINE
from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.lanes import item_size, minimum
from keepbit._cpu.simd.loops import Variable, count_up, if_else
from keepbit._cpu.simd.memory import address, pointer, prefetch, read_fields
from keepbit._cpu.simd.values import I32, I64, U64, Element, Index, Pointer, Value, as_value

EDGES_AHEAD = 8  # rows lie anywhere, so the processor cannot foresee them
_MOST_PREFETCHED = 1024  # bytes of a row; it foresees the rest


@traced
def in_range(index: Value, count: Index) -> Value:
    """`count` stands for anything out of range, as a negative index is once it is read as unsigned."""
    return minimum(index.view(U64), as_value(count).view(U64)).view(I64)


@traced
def index_at(array: int, is_wide: bool, offset: Index, count: Index) -> Value:
    index = Variable(as_value(0))
    for wide in if_else(is_wide):
        index.value = pointer(I64 if wide else I32, array + offset)[0].to(I64)
    return in_range(index.value, count)


@traced
def source_of(graph: Graph, call: EdgeCall, edge: Index) -> Value:
    return index_at(call.sources, graph.sources_are_wide, edge * graph.source_stride, graph.sources)


@traced
def target_of(graph: Graph, call: EdgeCall, edge: Index) -> Value:
    return index_at(call.targets, graph.targets_are_wide, edge * graph.target_stride, graph.targets)


class Row(NamedTuple):
    """One node's heads and channels."""

    start: Pointer
    strides: RowStrides

    def later(self, nodes: Index) -> "Row":
        return Row(self.start.shifted(nodes * self.strides.node), self.strides)

    def at(self, head: Index, channel: Index = 0) -> Pointer:
        return self.start.shifted(head * self.strides.head + channel * self.strides.channel)


def first_rows(graph: Graph, call: EdgeCall, element: Element) -> tuple[Row, Row]:
    """Of the values, and of the queries."""
    return (
        Row(pointer(element, call.values), read_fields(graph.value_strides)),
        Row(pointer(element, call.queries), read_fields(graph.query_strides)),
    )


@traced
def prefetch_row(graph: Graph, row: Pointer) -> None:
    size = minimum(graph.heads * graph.channels * item_size(row), _MOST_PREFETCHED)
    for offset in count_up(0, size, CACHE_LINE):
        prefetch(address(row) + offset)
