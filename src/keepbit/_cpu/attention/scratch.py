"""A thread's scratch, as views of just the rows or keys in hand."""

from typing import NamedTuple

from keepbit._cpu.attention.records import AttentionCall, AttentionPlan
from keepbit._cpu.matrices import Matrix, columns_of, rows_of
from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.lanes import maximum
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.values import FLAG, I64, Element, Pointer


class AttentionWork(NamedTuple):
    """What every routine of a chunk needs."""

    plan: AttentionPlan
    call: AttentionCall
    element: Element  # of q, k and v. Scratch holds its compute type.
    own: int  # the address of this thread's scratch
    shared: int  # and of the scratch that one pass leaves for the next


class GroupSpan(NamedTuple):
    """Some of a group's rows, or of its keys."""

    group: int
    first: int
    size: int


class Range(NamedTuple):
    """Some of the chunk's rows, or of the keys of a tile or a group."""

    first: int
    size: int


class Block(NamedTuple):
    rows: Range
    keys: Range
    first_key: int  # `keys.first`, counted among all the group's keys


class RowScratch(NamedTuple):
    """For each row."""

    q: Matrix
    out: Matrix  # not yet divided by `row_sum`
    dy: Matrix
    dq: Matrix
    row_max: Pointer
    row_sum: Pointer
    sink: Pointer
    delta: Pointer
    start: Pointer  # of the keys that `causal`, `window`, `starts` and `lengths` leave visible
    end: Pointer
    # These four are for the group's first key.
    where_address: Pointer
    bias_address: Pointer
    dbias_address: Pointer
    stream_index: Pointer


class KeyScratch(NamedTuple):
    """For each key."""

    k: Matrix
    k_transposed: Matrix
    v: Matrix
    v_transposed: Matrix
    dk: Matrix
    dv: Matrix


class BlockScratch(NamedTuple):
    """For each row of one block."""

    products: Matrix  # `q @ k.T`, or under a soft cap its tanh. Unless backward needs that, it is `scores`.
    scores: Matrix  # logits, and then weights
    dscores: Matrix
    block_max: Pointer
    correction: Pointer  # what the row's sums are multiplied by, as its maximum rises
    first_bit: Pointer  # where its dropout mask starts among the words drawn
    where_row: Pointer  # the address of its `where` for the tile: in the array, or in the copy below
    bias_row: Pointer
    where: Matrix
    bias: Matrix


def _buffer(work: AttentionWork, name: str, element: Element | None = None) -> Pointer:
    return pointer(element or work.element.compute, work.own + getattr(work.plan.buffers, name))


@traced
def address_list(work: AttentionWork) -> Pointer:
    """Room for an address for each row of the chunk, or each key of the tile."""
    return _buffer(work, "addresses", I64)


@traced
def lookahead(work: AttentionWork) -> Pointer:
    return _buffer(work, "lookahead", I64)


@traced
def reach_lists(work: AttentionWork) -> tuple[Pointer, Pointer]:
    """The start and the end of the reach of each stretch of the chunk's rows."""
    return _buffer(work, "reach_start", I64), _buffer(work, "reach_end", I64)


@traced
def row_scratch(work: AttentionWork, rows: Range) -> RowScratch:
    def matrix(name: str, pitch: int, columns: int) -> Matrix:
        return rows_of(Matrix(_buffer(work, name), pitch, 0, columns), *rows)

    head, value = (work.plan.head_pitch, work.plan.head_dim), (work.plan.value_pitch, work.plan.value_dim)
    floats = "row_max", "row_sum", "sink", "delta"
    integers = "start", "end", "where_address", "bias_address", "dbias_address", "stream_index"
    return RowScratch(
        q=matrix("q", *head),
        out=matrix("out", *value),
        dy=matrix("dy", *value),
        dq=matrix("dq", *head),
        **{name: _buffer(work, name) + rows.first for name in floats},
        **{name: _buffer(work, name, I64) + rows.first for name in integers},
    )


@traced
def key_scratch(work: AttentionWork, keys: Range) -> KeyScratch:
    def matrix(name: str, pitch: int, columns: int) -> Matrix:
        return rows_of(Matrix(_buffer(work, name), pitch, 0, columns), *keys)

    def transposed(name: str, rows: int) -> Matrix:
        return columns_of(Matrix(_buffer(work, name), work.plan.key_pitch, rows, 0), *keys)

    head, value = (work.plan.head_pitch, work.plan.head_dim), (work.plan.value_pitch, work.plan.value_dim)
    return KeyScratch(
        k=matrix("k", *head),
        # It has a row even if `head_dim` is 0, since `pack_tile` marks non-finite values in the first.
        k_transposed=transposed("k_transposed", maximum(work.plan.head_dim, 1)),
        v=matrix("v", *value),
        v_transposed=transposed("v_transposed", work.plan.value_dim),
        dk=matrix("dk", *head),
        dv=matrix("dv", *value),
    )


@traced
def block_scratch(work: AttentionWork, block: Block) -> BlockScratch:
    def matrix(name: str, element: Element | None = None) -> Matrix:
        return Matrix(_buffer(work, name, element), work.plan.key_pitch, block.rows.size, block.keys.size)

    return BlockScratch(
        products=matrix("products"),
        scores=matrix("scores"),
        dscores=matrix("dscores"),
        where=matrix("where", FLAG),
        bias=matrix("bias"),
        **{name: _buffer(work, name) for name in ("block_max", "correction")},
        **{name: _buffer(work, name, I64) for name in ("first_bit", "where_row", "bias_row")},
    )
