"""The plans for attention on the CPU.

A group is one matrix of keys and values. Its rows are all the queries that use it, from whichever heads and
batch entries. A chunk walks a group's keys a tile at a time, and for each tile its rows a block at a time.
"""

import math

from keepbit._contract.arrays import Shape, compute_type
from keepbit._cpu.attention.records import AttentionPlan, Buffers, Gradient, Gradients, Inputs, Operand
from keepbit._cpu.dropout.plan import stream_buffers
from keepbit._cpu.schedule import CACHE_LINE, WIDEST_STEP, carve, schedule
from keepbit._strides.axes import (
    ITEM_SIZES,
    TYPE_CODES,
    Strided,
    broadcast_strides,
    ceil_div,
    contiguous,
    pick,
    round_up,
    row_major_strides,
    strides_of,
    type_code,
    walk,
)

KEY_TILE = 256
SUM_CHUNK = 2**15  # elements of a gradient that one chunk clears or sums
_ROW_BLOCK = 96
_FORWARD_ROWS = 576  # enough to pay for packing the keys, and few enough to stay in L2
_WIDEST_PANEL = 32


class _Axes:
    """The scores' axes but the last, with the heads split in two: (..., G, H / G, Q)."""

    def __init__(self, inputs: Inputs, dbias: Strided | None) -> None:
        self.rank = len(inputs.scores)
        *batch, heads, queries, self.keys = (1, *inputs.scores) if self.rank == 2 else inputs.scores
        groups = inputs.k.shape[-3] if self.rank > 2 else 1
        self.ratio = heads // groups if groups else 1
        self.sizes = (*batch, groups, self.ratio, queries)
        count = len(batch)
        own = [axis for axis in range(count) if inputs.k.shape[axis] != 1 or inputs.v.shape[axis] != 1] + [
            count
        ]
        self.row_axes = [axis for axis in range(len(self.sizes)) if axis not in own]
        self.distinct = (
            self.split(self.element_strides(dbias.shape), self.ratio) if dbias else (1,) * len(self.sizes)
        )
        member_axes = [axis for axis in own if not self.distinct[axis]]
        self.group_axes = [axis for axis in own if axis not in member_axes] + member_axes
        self.groups, self.members, self.rows = (
            math.prod(pick(self.sizes, axes)) for axes in (own, member_axes, self.row_axes)
        )

    def element_strides(self, shape: Shape) -> tuple[int, ...]:
        return broadcast_strides(shape, row_major_strides(shape), self.rank)

    def split(self, strides: tuple[int, ...], ratio: int) -> tuple[int, ...]:
        *batch, head, query, last = (0, *strides) if self.rank == 2 else strides
        return (*batch, head * ratio, head, query, last)

    def by_row(self, strides: tuple[int, ...], code: int = -1) -> Operand:
        own = self.split(strides, self.ratio)
        return Operand(
            code, walk(self.sizes, own, self.group_axes), walk(self.sizes, own, self.row_axes), own[-1]
        )

    def by_key(self, strides: tuple[int, ...], code: int) -> Operand:
        own = self.split(strides, 1)
        return Operand(code, walk(self.sizes, own, self.group_axes), walk((self.keys,), own[-2:-1]), own[-1])


def _splits(units: int, threads: int) -> int:
    """Into how many pieces to cut each unit of work, so that every thread has an even share."""
    if not 0 < units < 8 * threads:
        return 1
    return min(threads // math.gcd(units, threads), ceil_div(4 * threads, units))


def _even_size(count: int, limit: int, step: int) -> int:
    """The size, up to about `limit`, that cuts `count` into equal pieces."""
    count = max(count, 1)
    return round_up(ceil_div(count, ceil_div(count, max(limit, 1))), step)


def _pitch(size: int, item_size: int) -> int:
    """Room for whole panels, in an odd number of cache lines, which spreads a column over the cache."""
    return (round_up(max(size, 1), _WIDEST_PANEL) * item_size // CACHE_LINE | 1) * CACHE_LINE // item_size


def _plan_gradients(
    axes: _Axes, inputs: Inputs, gradients: Gradients, slices: int, parts: int, teams: int
) -> tuple[list[Gradient], int, int]:
    """Return dq, dk, dv and dbias, the bytes of shared scratch, and the chunks that sum the copies."""
    compute = compute_type(inputs.q.dtype)
    item_size, planned, offset, chunks = ITEM_SIZES[compute], [], 0, 0
    key_batch = tuple(
        k if k != 1 else v for k, v in zip(inputs.k.shape[:-1], inputs.v.shape[:-1], strict=True)
    )
    rows_share_bias = any(axes.sizes[axis] > 1 and not axes.distinct[axis] for axis in axes.row_axes)
    for name, array, written, splits in (
        ("dq", gradients.dq, inputs.scores[:-1], parts),
        ("dk", gradients.dk, key_batch, slices),
        ("dv", gradients.dv, key_batch, slices),
        ("dbias", gradients.dbias or contiguous(compute, (0,)), (), slices if rows_share_bias else 1),
    ):
        count = math.prod(array.shape)
        strides, copies = [stride * item_size for stride in axes.element_strides(array.shape)], 1
        for axis, size in enumerate(written):
            if size != array.shape[axis]:  # the input was broadcast
                strides[axis], copies = copies * count * item_size, copies * size
        split_stride = copies * count * item_size if splits > 1 else 0
        copies *= splits * (teams if name == "dbias" else 1)
        # Chunks add to dbias, which is simple only in the compute type and in row-major order.
        in_scratch = copies != 1 or (name == "dbias" and array != contiguous(compute, array.shape))
        operand = axes.by_key if name in ("dk", "dv") else axes.by_row
        if in_scratch:
            target = operand(tuple(strides), TYPE_CODES[compute])
        else:
            target = operand(strides_of(array, axes.rank), type_code(array))
        path = walk(array.shape, array.strides)
        planned.append(
            Gradient(target, in_scratch, offset, split_stride, copies, count, type_code(array), path, chunks)
        )
        if in_scratch:
            offset += round_up((copies * count + WIDEST_STEP) * item_size, CACHE_LINE)
            chunks += ceil_div(count, SUM_CHUNK)
    return planned, offset, chunks


def plan_attention(inputs: Inputs, gradients: Gradients | None, threads: int) -> AttentionPlan:
    """The plan for forward, or with `gradients` for backward."""
    compute = compute_type(inputs.q.dtype)
    item_size, axes = ITEM_SIZES[compute], _Axes(inputs, gradients.dbias if gradients else None)
    groups, rows, keys, depth, width = (
        axes.groups,
        axes.rows,
        axes.keys,
        inputs.q.shape[-1],
        inputs.v.shape[-1],
    )
    units = groups // axes.members if axes.members else 0
    teams = max(min(axes.members, _splits(units, threads)), 1)
    if gradients is None:
        share = ceil_div(rows * groups, 4 * threads) if threads > 1 else rows
        chunk_rows = _even_size(rows, min(max(share, _ROW_BLOCK), _FORWARD_ROWS), 6)
        block_rows, slices = _even_size(chunk_rows, _ROW_BLOCK, 6), ceil_div(rows, chunk_rows)
        parts = max(min(_splits(groups * slices, threads), keys // KEY_TILE), 1)
    else:
        # Slices need copies of dk and dv, and parts need copies of dq, so cut the longer side.
        splits = _splits(units * teams, threads)
        slices = max(min(splits, rows // 24), 1) if rows >= keys else 1
        parts = max(min(splits, keys // WIDEST_STEP), 1) if rows < keys else 1
        block_rows = _even_size(ceil_div(rows, slices), _ROW_BLOCK, 6)
        chunk_rows = round_up(ceil_div(rows, slices), block_rows)
    key_tile = min(round_up(max(ceil_div(keys, parts), 1), 32), KEY_TILE)
    depth_pitch, width_pitch, key_pitch = (_pitch(size, item_size) for size in (depth, width, key_tile))

    stream, stream_bytes = stream_buffers(block_rows * (key_tile // 32 + 1))
    by_row, by_block, backward = chunk_rows + WIDEST_STEP, block_rows + WIDEST_STEP, gradients is not None
    elements = {
        "q": (chunk_rows + 1) * depth_pitch,
        "dy": (chunk_rows + 1) * width_pitch * backward,
        "result": (chunk_rows + 1) * (depth_pitch if backward else width_pitch),
        "k": key_tile * depth_pitch,
        "k_transposed": depth_pitch * key_pitch,
        "v": key_tile * width_pitch,
        "v_transposed": width_pitch * key_pitch * backward,
        "dk": key_tile * depth_pitch * backward,
        "dv": key_tile * width_pitch * backward,
        "scores": block_rows * key_pitch,
        "dscores": block_rows * max(key_pitch, width_pitch) * backward,
        "bias": block_rows * key_pitch * (inputs.bias is not None),
    }
    sizes = dict.fromkeys(Buffers._fields, 8 * by_row) | {
        name: size * item_size for name, size in elements.items()
    }
    sizes |= dict.fromkeys(("where_line", "bias_line", "first_bit", "new_top"), 8 * by_block)
    sizes |= {"stream": stream_bytes, "where": block_rows * key_pitch, "key_at": 8 * (key_tile + WIDEST_STEP)}
    buffers, own_bytes = carve(Buffers, **sizes)

    def by_row_of(array: Strided | None) -> Operand:
        return axes.by_row(strides_of(array, axes.rank), type_code(array))

    sums_deltas, deltas_offset = inputs.q.dtype != compute, 0
    if gradients is None:
        planned = [Gradient(by_row_of(None), False, 0, 0, 0, 0, -1, walk((), ()), 0)] * 4
        chunks = groups * slices
        partial_bytes = chunks * parts * chunk_rows * (width_pitch + 2) * item_size if parts > 1 else 0
        passes = schedule([chunks * parts, chunks if parts > 1 else 0], own_bytes, partial_bytes)
    else:
        planned, deltas_offset, summing = _plan_gradients(axes, inputs, gradients, slices, parts, teams)
        clearing = ceil_div(planned[3].copies * planned[3].elements, SUM_CHUNK)
        chunks, early = units * teams * slices * parts, sums_deltas and keys > key_tile
        shared_bytes = deltas_offset + early * groups * slices * parts * chunk_rows * item_size
        passes = schedule([clearing, early * chunks, chunks, summing], own_bytes, shared_bytes)
    dq, dk, dv, dbias = planned
    return AttentionPlan(
        schedule=passes,
        buffers=buffers,
        stream=stream,
        rows=rows,
        keys=keys,
        depth=depth,
        width=width,
        depth_pitch=depth_pitch,
        width_pitch=width_pitch,
        key_pitch=key_pitch,
        key_tile=key_tile,
        block_rows=block_rows,
        chunk_rows=chunk_rows,
        slices=slices,
        parts=parts,
        members=axes.members,
        teams=teams,
        team_stride=dbias.copies // teams * dbias.elements * item_size,
        sums_deltas=sums_deltas,
        deltas_offset=deltas_offset,
        q=by_row_of(inputs.q),
        k=axes.by_key(strides_of(inputs.k, axes.rank), type_code(inputs.k)),
        v=axes.by_key(strides_of(inputs.v, axes.rank), type_code(inputs.v)),
        bias=by_row_of(inputs.bias),
        where=by_row_of(inputs.where),
        lengths=by_row_of(inputs.lengths),
        query=axes.by_row((*(0,) * (axes.rank - 2), 1, 0)),
        stream_index=axes.by_row(axes.element_strides(inputs.whole)),
        out=by_row_of(inputs.out),
        stats=by_row_of(contiguous(compute, (*inputs.scores[:-1], 2))),
        dy=by_row_of(gradients.dy if gradients else None),
        dq=dq,
        dk=dk,
        dv=dv,
        dbias=dbias,
    )
