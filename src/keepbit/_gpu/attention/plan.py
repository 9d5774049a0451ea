"""Which attention is fused, in what tiles, and how the kernels find each head's matrices."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from keepbit._contract.arrays import Shape
from keepbit._gpu.launch import has_warp_groups
from keepbit._gpu.walks import RowWalk, Strides, Walk, row_walk, shortest_walk
from keepbit._operators.attention import AttentionOptions
from keepbit._strides.axes import pick, row_major_strides

# The tiles of wider heads fit neither the registers nor shared memory.
MOST_HEAD_BYTES = 512
SHORTEST_SIDE = 16  # of a product on tensor cores


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for, beside its arguments' types."""

    queries: int  # of a tile. Its keys are whole words of the mask stream.
    keys: int
    keys_down: bool  # whether a tile has a row for each key, and not for each query
    key_size: int  # D
    value_size: int  # E
    precision: str  # of float32 products
    has_bounds: bool  # `starts` or `lengths`
    has_masks: bool  # `where` or `bias`, either of which may hide any score
    where_is_packed: bool
    where_has_rows: bool  # if not, as for padding, a tile reads one row
    bias_has_rows: bool
    drops: bool
    rows_start_words: bool  # of the mask stream
    index: tl.dtype


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile  # and dbias
    dk_dv: Tile


# By the widest head that they serve. They are chosen from the compiler's output, not from timings. With
# 4 warps, two programs share a multiprocessor, and one can draw its mask while the other has the tensor
# cores. With 8, each thread loads half as much, and so spills less.
HALF_TILES = {
    64: Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 128, 8, 3)),
    128: Tiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(32, 128, 8, 3)),
    256: Tiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 8, 2)),
}
FLOAT32_TILES = {
    64: Tiles(Tile(32, 32, 4, 2), Tile(64, 32, 8, 2), Tile(32, 64, 8, 2)),
    128: Tiles(Tile(32, 32, 4, 2), Tile(32, 32, 8, 2), Tile(16, 32, 8, 2)),
}


def choose_tiles(queries: int, head_size: int, item_size: int, has_gaps: bool) -> Tiles:
    table = HALF_TILES if item_size == 2 else FLOAT32_TILES
    tiles = next(tiles for widest, tiles in table.items() if head_size <= widest)
    if queries <= SHORTEST_SIDE:
        return Tiles(*(Tile(SHORTEST_SIDE, min(tile.keys, 64), 4, tile.stages) for tile in tiles))
    # Each of these takes registers, and any two would spill them.
    if sum([head_size > 64, has_gaps, not has_warp_groups()]) >= 2:
        tiles = Tiles(tiles.forward._replace(keys=32), tiles.dq._replace(keys=32), tiles.dk_dv)
    if has_gaps and not has_warp_groups():
        fewer = max(tiles.dk_dv.queries // 2, SHORTEST_SIDE)
        tiles = tiles._replace(dk_dv=tiles.dk_dv._replace(queries=fewer))
    return tiles


def _padded(shape: Shape, rank: int) -> Shape:
    return (*(1,) * (rank - len(shape)), *shape)


def is_fused(options: AttentionOptions, arrays: Mapping[str, Tensor]) -> bool:
    """For either pass. Backward is fused only where forward is, since it needs forward's `stats`."""
    q, k, v = (arrays[name] for name in "qkv")
    sizes, rank = (q.shape[-1], v.shape[-1]), len(options.scores)
    if q.dtype == torch.float64 or max(sizes) * q.itemsize > MOST_HEAD_BYTES:
        return False
    if options.p == 1.0 or 0 in (*options.scores, *sizes):  # no product is left to fuse
        return False
    # Each row of `dq` has one head of the scores, and the same heads add up to `dk` as to `dv`.
    return "dy" not in arrays or (
        _padded(q.shape, rank)[:-1] == tuple(options.scores[:-1])
        and _padded(k.shape, rank)[:-1] == _padded(v.shape, rank)[:-1]
    )


class Sharing(NamedTuple):
    """The sheets that add up to each matrix of a gradient: `owners`' offset plus each of `members`'."""

    owners: Walk
    members: Walk
    member_count: int


class Sheets:
    """Numbers the `(Q, K)` matrices of the scores, as `(..., G, H // G)` in row-major order."""

    def __init__(self, scores: Shape, k: Shape) -> None:
        self.rank = max(len(scores), 3)
        *batch, heads = _padded(scores, self.rank)[:-2]
        groups = _padded(k, self.rank)[-3]
        self.shape = (*batch, groups, heads // groups)
        self.count = math.prod(self.shape)

    def walk(self, strides: Strides, by_group: bool = False) -> RowWalk:
        """`strides` are for `rank` axes, of which the third from the end is heads, or else groups."""
        *batch, head, row, column = strides
        heads = (head, 0) if by_group else (head * self.shape[-1], head)
        return row_walk(shortest_walk(self.shape, (*batch, *heads)), row, column)

    def sharing(self, shape: Shape, by_group: bool = False) -> Sharing:
        """For the gradient of an operand of `shape`."""
        *batch, heads = _padded(shape, self.rank)[:-2]
        own = (*batch, heads, 1 if by_group else heads)
        kept = [axis for axis, size in enumerate(own) if size != 1]
        summed = [axis for axis, size in enumerate(own) if size == 1]
        numbers = row_major_strides(self.shape)
        owners, members = (
            shortest_walk(pick(self.shape, axes), pick(numbers, axes)) for axes in (kept, summed)
        )
        return Sharing(owners, members, math.prod(members.sizes))
