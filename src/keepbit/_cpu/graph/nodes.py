"""Reading an index that may be out of range, and finding the row that it names."""

from keepbit._cpu.graph.plan import EdgeCall, Graph
from keepbit._cpu.schedule import CACHE_LINE
from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.lanes import item_size, minimum
from keepbit._cpu.simd.loops import Variable, count_up, either
from keepbit._cpu.simd.memory import address, pointer, prefetch
from keepbit._cpu.simd.values import I32, I64, U64, Element, Index, Pointer, Value, as_value

EDGES_AHEAD = 8  # rows lie anywhere, so the processor cannot foresee them
_MOST_PREFETCHED = 1024  # bytes of a row; it foresees the rest


@traced
def in_range(index: Value, count: Index) -> Value:
    """`count` stands for anything out of range, as a negative index is once it is read as unsigned."""
    return minimum(index.view(U64), as_value(count).view(U64)).view(I64)


@traced
def index_at(array: int, is_wide: bool, position: Index, count: Index) -> Value:
    index = Variable(as_value(0))
    for wide in either(is_wide):
        index.value = pointer(I64 if wide else I32, array)[position].to(I64)
    return in_range(index.value, count)


@traced
def source_of(graph: Graph, call: EdgeCall, edge: Index) -> Value:
    return index_at(call.sources, graph.sources_are_wide, edge, graph.sources)


@traced
def target_of(graph: Graph, call: EdgeCall, edge: Index) -> Value:
    return index_at(call.targets, graph.targets_are_wide, edge, graph.targets)


@traced
def row_at(graph: Graph, element: Element, array: int, node: Index) -> Pointer:
    return pointer(element, array) + node * (graph.heads * graph.channels)


@traced
def prefetch_row(graph: Graph, row: Pointer) -> None:
    size = minimum(graph.heads * graph.channels * item_size(row), _MOST_PREFETCHED)
    for offset in count_up(0, size, CACHE_LINE):
        prefetch(address(row) + offset)
