"""The plans for attention on the CPU: how the work is cut, and how much scratch that takes."""

import math
from typing import NamedTuple

from keepbit._contract.arrays import Shape, compute_type
from keepbit._cpu.attention.axes import Axes
from keepbit._cpu.attention.records import AttentionPlan, Buffers, Gradient, Layout, Splits
from keepbit._cpu.schedule import CACHE_LINE, LOOKAHEAD_NUMBERS, WIDEST_STEP, WIDEST_VECTOR, carve, schedule
from keepbit._cpu.stream import stream_buffers
from keepbit._strides.axes import (
    ITEM_SIZES,
    TYPE_CODES,
    Strided,
    ceil_div,
    contiguous,
    round_up,
    strides_of,
    type_code,
    walk,
)
from keepbit._strides.tracing import gcd, lcm, maximum, minimum

SUM_CHUNK = 2**15  # elements of a gradient that one chunk clears or sums
REACH_ROWS = 256  # in a stretch, which is skipped whole if its reach misses a tile
_TILE_KEYS = 256
_BLOCK_ROWS = 96
_FORWARD_ROWS = 576  # enough to pay for packing the keys, and few enough to stay in L2
_FEWEST_ROWS = 24  # that are worth a split of their own
_MOST_ROWS_IN_PLACE = 4
_SPARE_ELEMENTS = 2**20  # of scratch, which are not worth any time to save
_PRODUCT_ROWS = 6  # that a product holds in registers
_WIDEST_PANEL = 32


class _Cut(NamedTuple):
    splits: Splits
    chunk_rows: int
    block_rows: int
    turns: int = 1


class _Pitches(NamedTuple):
    head: int
    value: int
    key: int


def _splits(units: int, threads: int) -> int:
    """Into how many pieces to cut each unit of work, so that every thread has an even share."""
    if not 0 < units < 8 * threads:
        return 1
    return minimum(threads // gcd(units, threads), ceil_div(4 * threads, units))


def _even_rows(rows: int, limit: int) -> int:
    """The size, up to about `limit`, that cuts `rows` into equal pieces."""
    rows = maximum(rows, 1)
    return round_up(ceil_div(rows, ceil_div(rows, limit)), _PRODUCT_ROWS)


def _cut_forward(axes: Axes, threads: int) -> _Cut:
    """Split the rows, and the keys too if that still leaves threads idle."""
    share = ceil_div(axes.rows * axes.groups, 4 * threads) if threads > 1 else axes.rows
    chunk_rows = _even_rows(axes.rows, minimum(maximum(share, _BLOCK_ROWS), _FORWARD_ROWS))
    row_splits = ceil_div(axes.rows, chunk_rows)
    key_splits = maximum(minimum(_splits(axes.groups * row_splits, threads), axes.keys // _TILE_KEYS), 1)
    return _Cut(Splits(1, row_splits, key_splits), chunk_rows, _even_rows(chunk_rows, _BLOCK_ROWS))


def _cut_backward(axes: Axes, arrays: dict[str, Strided], group_sets: int, threads: int) -> _Cut:
    """Row splits need copies of dk and dv, and key splits copies of dq, so split the longer side.

    Group splits need copies of dbias. If that is large they take turns instead: each has other rows than the
    rest at each turn, and adds to the same dk and dv at every one.
    """
    sizes = {name: math.prod(array.shape) for name, array in arrays.items()}
    most_row_splits = maximum(axes.rows // maximum(_FEWEST_ROWS, axes.rows_per_dbias), 1)
    group_splits, turns = maximum(minimum(axes.groups_per_dbias, _splits(group_sets, threads)), 1), 1
    if axes.has_dbias_by_query:
        key_elements, budget = maximum(sizes["k"] + sizes["v"], 1), maximum(sizes["dbias"], _SPARE_ELEMENTS)
        if (group_splits - 1) * sizes["dbias"] > maximum(key_elements, _SPARE_ELEMENTS):
            group_splits = turns = minimum(group_splits, most_row_splits)
        most_row_splits = minimum(most_row_splits // turns, maximum(budget // key_elements, 2))
    wanted = _splits(group_sets * group_splits, threads)
    row_splits = turns * (minimum(wanted, most_row_splits) if axes.rows >= axes.keys else 1)
    key_splits = maximum(minimum(wanted, axes.keys // WIDEST_STEP), 1) if axes.rows < axes.keys else 1
    rows = ceil_div(axes.rows, row_splits)
    block_rows = round_up(_even_rows(rows, _BLOCK_ROWS), lcm(axes.rows_per_dbias, 2))
    return _Cut(Splits(group_splits, row_splits, key_splits), round_up(rows, block_rows), block_rows, turns)


def _pitch(size: int, item_size: int) -> int:
    """Room for whole panels. Long rows take an odd number of lines, to spread a column over the cache."""
    lines = round_up(maximum(size, 1), _WIDEST_PANEL) * item_size // CACHE_LINE
    return (lines | 1 if lines > 2 else lines) * CACHE_LINE // item_size


def _carve_scratch(
    arrays: dict[str, Strided], cut: _Cut, keys: int, pitch: _Pitches, stream_bytes: int, is_capped: bool
) -> tuple[Buffers, int]:
    """`keys` are those of a tile. Matrices that the call does not use get no room."""
    item_size, backward = ITEM_SIZES[compute_type(arrays["q"].dtype)], "dy" in arrays
    rows, block_rows = cut.chunk_rows + 1, cut.block_rows  # products take rows in pairs
    head_dim, (*_, all_keys, value_dim) = arrays["q"].shape[-1], arrays["v"].shape
    gradient_keys = minimum(keys, all_keys + 1) * backward  # products take keys in pairs too
    floats = {
        "q": rows * pitch.head,
        "out": rows * pitch.value * (not backward),
        "dy": rows * pitch.value * backward,
        "dq": rows * pitch.head * backward,
        "k": keys * pitch.head,
        "k_transposed": round_up(maximum(head_dim, 1), WIDEST_VECTOR) * pitch.key,
        "v": keys * pitch.value,
        "v_transposed": round_up(value_dim, WIDEST_VECTOR) * pitch.key * backward,
        "dk": gradient_keys * pitch.head,
        "dv": gradient_keys * pitch.value,
        # With no room of their own, the products lie at the start of the next buffer, the scores.
        "products": block_rows * pitch.key * (backward and is_capped),
        "scores": block_rows * pitch.key,
        "dscores": block_rows * maximum(pitch.key, pitch.value) * backward,
        "bias": block_rows * pitch.key * ("bias" in arrays),
    }
    floats |= dict.fromkeys(("row_max", "row_sum", "sink", "delta"), rows + WIDEST_VECTOR)
    floats |= dict.fromkeys(("block_max", "correction"), block_rows + WIDEST_VECTOR)
    integers = dict.fromkeys(("start", "end", "where_address", "bias_address", "dbias_address"), rows)
    integers |= {"stream_index": rows, "addresses": maximum(rows, keys), "lookahead": LOOKAHEAD_NUMBERS}
    integers |= dict.fromkeys(("reach_start", "reach_end"), ceil_div(rows, REACH_ROWS))
    integers |= dict.fromkeys(("first_bit", "where_row", "bias_row"), block_rows)
    return carve(
        Buffers,
        stream=stream_bytes,
        where=block_rows * pitch.key * ("where" in arrays),
        **{name: count * item_size for name, count in floats.items()},
        **{name: count * 8 for name, count in integers.items()},
    )


def _plan_gradients(
    axes: Axes, arrays: dict[str, Strided], scores: Shape, cut: _Cut
) -> tuple[list[Gradient], int, int]:
    """Return dq, dk, dv and dbias, the bytes that their copies take, and the chunks that sum those."""
    compute = compute_type(arrays["q"].dtype)
    item_size, planned, offset, chunks = ITEM_SIZES[compute], [], 0, 0
    k, v = arrays["k"].shape[:-1], arrays["v"].shape[:-1]
    key_shape = tuple(size if size != 1 else other for size, other in zip(k, v, strict=True))
    splits, takes_turns = cut.splits, cut.turns > 1
    for name, written, writers in (
        ("dq", scores[:-1], splits.keys),
        ("dk", key_shape, splits.rows // cut.turns),
        ("dv", key_shape, splits.rows // cut.turns),
        ("dbias", (), splits.rows if axes.splits_share_dbias else 1),
    ):
        array = arrays.get(name, contiguous(compute, (0,)))
        count = math.prod(array.shape)
        strides, copies = [stride * item_size for stride in axes.element_strides(array.shape)], 1
        for axis, size in enumerate(written):
            if size != array.shape[axis]:  # the input was broadcast
                strides[axis], copies = copies * count * item_size, copies * size
        split_stride = copies * count * item_size if writers > 1 else 0
        copies *= writers * (splits.groups // cut.turns if name == "dbias" else 1)
        # Adding to an array is simple only in the compute type and in row-major order.
        is_added_to = name == "dbias" or (takes_turns and name != "dq")
        in_scratch = copies != 1 or (is_added_to and array != contiguous(compute, array.shape))
        layout = axes.by_key if name in ("dk", "dv") else axes.by_row
        if in_scratch:
            target = layout(tuple(strides), TYPE_CODES[compute])
        else:
            target = layout(strides_of(array, axes.rank), type_code(array))
        path = walk(array.shape, array.strides)
        planned.append(
            Gradient(target, in_scratch, offset, split_stride, copies, count, type_code(array), path, chunks)
        )
        if in_scratch:
            offset += round_up((copies * count + WIDEST_STEP) * item_size, CACHE_LINE)
            chunks += ceil_div(count, SUM_CHUNK)
    return planned, offset, chunks


def _has_whole_vectors(array: Strided) -> bool:
    return array.shape[-1] % WIDEST_VECTOR == 0 and array.strides[-1] == ITEM_SIZES[array.dtype]


def plan_attention(
    named_arrays: tuple[tuple[str, Strided], ...], scores: Shape, whole: Shape, is_capped: bool, threads: int
) -> AttentionPlan:
    """The plan for forward, or with a `dy` for backward. `whole` is the dropout mask's whole shape."""
    arrays = dict(named_arrays)
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    compute, backward, axes = compute_type(q.dtype), "dy" in arrays, Axes(scores, k, v, arrays.get("dbias"))
    item_size, head_dim, value_dim = ITEM_SIZES[compute], q.shape[-1], v.shape[-1]
    group_sets = axes.groups // maximum(axes.groups_per_dbias, 1)  # no two sets add to the same gradient
    cut = _cut_backward(axes, arrays, group_sets, threads) if backward else _cut_forward(axes, threads)
    splits, chunk_rows, block_rows, turns = cut
    tile_keys = minimum(round_up(maximum(ceil_div(axes.keys, splits.keys), 1), _WIDEST_PANEL), _TILE_KEYS)
    # A row of scores has a spare vector, since its hidden end is filled from any key on.
    key_pitch = tile_keys + WIDEST_VECTOR
    pitches = _Pitches(_pitch(head_dim, item_size), _pitch(value_dim, item_size), key_pitch)
    stream, stream_bytes = stream_buffers(block_rows * (tile_keys // 32 + 1))
    buffers, own_bytes = _carve_scratch(arrays, cut, tile_keys, pitches, stream_bytes, is_capped)

    def by_row(array: Strided | None) -> Layout:
        return axes.by_row(strides_of(array, axes.rank), type_code(array))

    chunks = group_sets * math.prod(splits)
    has_delta_pass = backward and q.dtype != compute and axes.keys > tile_keys
    if backward:
        (dq, dk, dv, dbias), copy_bytes, summing = _plan_gradients(axes, arrays, scores, cut)
        clearing = ceil_div(dbias.copies * dbias.elements, SUM_CHUNK)
        delta_bytes = has_delta_pass * axes.groups * splits.rows * splits.keys * chunk_rows * item_size
        counts = [clearing, has_delta_pass * chunks, *[chunks // turns] * turns, summing]
        passes = schedule(counts, own_bytes, copy_bytes + delta_bytes)
    else:
        dq = dk = dv = dbias = Gradient(by_row(None), False, 0, 0, 0, 0, -1, walk((), ()), 0)
        copy_bytes, joining = 0, chunks // splits.keys if splits.keys > 1 else 0
        partial_bytes = joining * splits.keys * chunk_rows * (pitches.value + 2) * item_size
        passes = schedule([chunks, joining], own_bytes, partial_bytes)
    return AttentionPlan(
        schedule=passes,
        buffers=buffers,
        stream=stream,
        rows=axes.rows,
        keys=axes.keys,
        head_dim=head_dim,
        value_dim=value_dim,
        head_pitch=pitches.head,
        value_pitch=pitches.value,
        key_pitch=pitches.key,
        tile_keys=tile_keys,
        block_rows=block_rows,
        chunk_rows=chunk_rows,
        splits=splits,
        groups_per_dbias=axes.groups_per_dbias,
        group_sets=group_sets,
        dbias_stride=(turns == 1) * (dbias.copies // splits.groups) * dbias.elements * item_size,
        turns=turns,
        reads_in_place=axes.rows <= _MOST_ROWS_IN_PLACE and all(map(_has_whole_vectors, (k, v))),
        has_delta_pass=has_delta_pass,
        deltas_offset=copy_bytes,
        q=by_row(q),
        k=axes.by_key(strides_of(k, axes.rank), type_code(k)),
        v=axes.by_key(strides_of(v, axes.rank), type_code(v)),
        bias=by_row(arrays.get("bias")),
        where=by_row(arrays.get("where")),
        lengths=by_row(arrays.get("lengths")),
        starts=by_row(arrays.get("starts")),
        sinks=by_row(arrays.get("sinks")),
        out=by_row(arrays["out"]),
        stats=by_row(contiguous(compute, (*scores[:-1], 2))),
        row_numbers=by_row(contiguous(compute, (*scores[:-1], 1))),
        dy=by_row(arrays.get("dy")),
        dq=dq,
        dk=dk,
        dv=dv,
        dbias=dbias,
        query=axes.by_row((*(0,) * (axes.rank - 2), 1, 0)),
        stream_index=axes.by_row(axes.element_strides(whole)),
    )
