"""The plans and calls of the kernels on graphs."""

from typing import NamedTuple

from keepbit._cpu.schedule import Schedule, carve, schedule
from keepbit._strides.axes import ceil_div, round_up
from keepbit._strides.tracing import maximum, minimum

_CHUNK = 2**15  # elements of light work
_ROW_CHUNK = 2**18  # elements of the rows that a chunk's edges read
_BLOCK = 2**10  # elements that stay in L1
_MOST_PARTS = 16


class SegmentCall(NamedTuple):
    """Forward has `x`, and backward `dy` and `y`."""

    x: int = 0
    dy: int = 0
    y: int = 0
    index: int = 0  # type: ignore[assignment]  # tuples have a method of this name
    out: int = 0


class Tables(NamedTuple):
    """Offsets in the shared scratch.

    Each has a row for each segment, then one for bad indices, for each part.
    """

    maxima: int
    sums: int
    residues: int  # what rounding has left out of the sums of float64 data


class Buffers(NamedTuple):
    """Offsets in a thread's scratch, for one block of rows."""

    places: int
    gathered: int
    terms: int


class SegmentPlan(NamedTuple):
    schedule: Schedule
    tables: Tables
    buffers: Buffers
    rows: int
    columns: int
    segments: int
    is_wide: bool  # the index is int64, not int32
    index_stride: int
    parts: int  # runs of rows, each with tables of its own
    part_rows: int
    chunk_rows: int
    block_rows: int


def plan_segments(
    rows: int, columns: int, segments: int, is_wide: bool, index_stride: int, item_size: int, backward: bool
) -> SegmentPlan:
    """`item_size` is the compute type's. All the parts' tables take less memory than the data."""
    most_parts = maximum(minimum(rows // (4 * segments + 4), rows * columns // _CHUNK, _MOST_PARTS), 1)
    parts, chunk_rows = 1 << (most_parts.bit_length() - 1), maximum(_CHUNK // maximum(columns, 1), 1)
    entries = parts * (segments + 1) * columns
    tables, shared_bytes = carve(
        Tables,
        maxima=entries * item_size * (not backward),
        sums=entries * 8,
        residues=entries * 8 * (item_size == 8),
    )
    scan_and_join = [parts, ceil_div(segments + 1, chunk_rows)]
    chunks = [*([0, 0] if backward else scan_and_join), *scan_and_join, ceil_div(rows, chunk_rows)]
    block_rows = maximum(minimum(_BLOCK // maximum(columns, 1), rows), 1)
    block_bytes = block_rows * columns * item_size
    buffers, own_bytes = carve(Buffers, places=8 * block_rows, gathered=block_bytes, terms=block_bytes)
    sizes = index_stride, parts, ceil_div(rows, parts), chunk_rows, block_rows
    return SegmentPlan(
        schedule(chunks, own_bytes, shared_bytes), tables, buffers, rows, columns, segments, is_wide, *sizes
    )


class EdgeCall(NamedTuple):
    """An absent array has address 0."""

    negative_slope: float
    values: int = 0
    weights: int = 0
    queries: int = 0
    att: int = 0
    sources: int = 0
    targets: int = 0
    out: int = 0


class RowStrides(NamedTuple):
    """In bytes, of an array with a row for each node."""

    node: int
    head: int
    channel: int


class Graph(NamedTuple):
    edges: int
    sources: int
    targets: int
    heads: int
    channels: int
    sources_are_wide: bool
    targets_are_wide: bool
    source_stride: int
    target_stride: int
    value_strides: RowStrides
    query_strides: RowStrides
    is_dense: bool  # vectors can run along the channels of both, or along the heads if there is one channel


class EdgeDotPlan(NamedTuple):
    schedule: Schedule
    graph: Graph
    chunk_edges: int


def _chunk_edges(graph: Graph) -> int:
    return maximum(_ROW_CHUNK // maximum(graph.heads * maximum(graph.channels, 16), 1), 64)


def plan_edge_dot(graph: Graph) -> EdgeDotPlan:
    return EdgeDotPlan(schedule([ceil_div(graph.edges, _chunk_edges(graph))], 0), graph, _chunk_edges(graph))


class Lists(NamedTuple):
    """Offsets in the shared scratch."""

    counts: int  # for each part and target: its edges, and then where the next of them goes in `order`
    offsets: int  # where each target's edges start in `order`
    order: int  # an entry for each edge, sorted by target: its source as int64, and then its weights
    partials: int  # two rows for each chunk: its shares of the targets that it starts and ends inside


class EdgeSumPlan(NamedTuple):
    schedule: Schedule
    graph: Graph
    lists: Lists
    parts: int  # runs of edges, which are counted and placed apart
    part_edges: int
    chunk_items: int
    entry_bytes: int


def plan_edge_sum(graph: Graph, item_size: int, threads: int) -> EdgeSumPlan:
    """The sort is stable, so its parts may follow the threads."""
    rows, row_bytes = graph.targets + 1, graph.heads * graph.channels * item_size
    parts = maximum(minimum(threads, graph.edges // rows, graph.edges // _CHUNK, _MOST_PARTS), 1)
    chunks = ceil_div(graph.edges + graph.targets, _chunk_edges(graph))
    entry_bytes = round_up(8 + graph.heads * item_size, 8)
    lists, shared_bytes = carve(
        Lists,
        counts=8 * parts * rows,
        offsets=8 * rows,
        order=entry_bytes * graph.edges,
        partials=2 * chunks * row_bytes,
    )
    passes = schedule([parts, 1, parts, chunks, chunks - 1 if chunks else 0], 3 * row_bytes, shared_bytes)
    sizes = parts, ceil_div(graph.edges, parts), _chunk_edges(graph), entry_bytes
    return EdgeSumPlan(passes, graph, lists, *sizes)
