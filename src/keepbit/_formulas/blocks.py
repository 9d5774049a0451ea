"""Attention's scores, cut into blocks of whole rows for the formulas."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from keepbit._contract.arrays import Shape
from keepbit._contract.dropout import MaskBox
from keepbit._contract.masks import Band
from keepbit._strides.axes import round_up

Box = tuple[slice, ...]

# A block holds about this many scores, keys and values together, unless one query alone needs more.
BLOCK_ELEMENTS = 2**24
# Few queries let a block skip most of what a band hides.
BLOCK_QUERIES = 128

# How attention's arrays lie. All the others broadcast to the scores.
OF_QUERIES = ("q", "out", "dy", "dq", "dsinks")
OF_KEYS = ("k", "v", "dk", "dv")
OF_ROWS = ("lse", "dlse")


class Block(NamedTuple):
    batch: Box
    groups: slice
    heads: slice
    queries: slice
    keys: slice
    band: Band  # in the block's own positions
    mask: MaskBox

    @property
    def of_scores(self) -> Box:
        return (*self.batch, self.heads, self.queries, self.keys)

    @property
    def of_queries(self) -> Box:
        return (*self.batch, self.heads, self.queries, slice(None))

    @property
    def of_keys(self) -> Box:
        return (*self.batch, self.groups, self.keys, slice(None))

    @property
    def shape(self) -> Shape:
        return _sizes(self.of_scores)


def _sizes(box: Box) -> Shape:
    return tuple(cut.stop - cut.start for cut in box)


def _cuts(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _boxes(shape: Shape, limit: int) -> Iterator[Box]:
    """Cut `shape` into boxes of at most `limit` elements, and at least one."""
    steps = [max(limit // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    return itertools.product(*map(_cuts, shape, steps))


def _visible_keys(band: Band, first_query: int, last_query: int, keys: int) -> slice:
    """At least one if there is any, so that a block that sees nothing is no special case.

    Cuts lie on multiples of 32, which keeps aligned rows aligned, in memory and in the mask stream.
    """
    start = 0 if band.low is None else max(min(first_query + band.low, keys - 1), 0)
    stop = keys if band.high is None else max(last_query + band.high, start) + 1
    return slice(start // 32 * 32, min(round_up(stop, 32), keys))


def _mask_of(mask: MaskBox, box: Box) -> MaskBox:
    """The part of `mask` for this box of the scores. An axis of 1 is shared, or else is not cut."""
    shape, whole, start = (
        (fill,) * (len(box) - len(values)) + tuple(values)
        for values, fill in zip(mask, (1, 1, 0), strict=True)
    )
    box = tuple(slice(0, 1) if size == 1 else cut for size, cut in zip(shape, box, strict=True))
    return MaskBox(_sizes(box), whole, tuple(at + cut.start for at, cut in zip(start, box, strict=True)))


def queries_in_block(queries: int, row_elements: int) -> int:
    """If each has that many scores."""
    return max(min(queries, BLOCK_QUERIES, BLOCK_ELEMENTS // max(row_elements, 1)), 1)


def plan_blocks(options: Any, groups: int, key_size: int) -> Iterator[Block]:
    """Blocks that cover each row once, and all that the band shows of it.

    Scores without heads count as one head. `key_size` is the number of elements of one key and its value.
    """
    if 0 in options.scores[:-1]:
        return
    *batch, heads, queries, keys = options.scores if len(options.scores) > 2 else (1, *options.scores)
    group_size = heads // groups
    block_queries = queries_in_block(queries, group_size * keys)
    rows = group_size * block_queries
    group_elements = max(rows * keys + (rows + group_size * keys) * key_size, 1)
    for *batch_box, group_cut in _boxes((*batch, groups), BLOCK_ELEMENTS // group_elements):
        head_cut = slice(group_cut.start * group_size, group_cut.stop * group_size)
        for query_cut in _cuts(queries, block_queries):
            first_query = options.query_start + query_cut.start
            key_cut = _visible_keys(options.band, first_query, options.query_start + query_cut.stop - 1, keys)
            shift = first_query - key_cut.start
            band = Band(*(None if side is None else side + shift for side in options.band))
            mask = _mask_of(options.box, (*batch_box, head_cut, query_cut, key_cut))
            yield Block(tuple(batch_box), group_cut, head_cut, query_cut, key_cut, band, mask)
