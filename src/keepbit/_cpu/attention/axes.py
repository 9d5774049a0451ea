"""Sorting the scores' axes into those that count groups and those that count a group's rows."""

import math

from keepbit._contract.arrays import Shape
from keepbit._cpu.attention.records import Layout
from keepbit._strides.axes import Strided, broadcast_strides, pick, row_major_strides, walk
from keepbit._strides.tracing import maximum


class Axes:
    """The scores' axes but the last, with the heads cut in two: (..., G, H / G, Q)."""

    def __init__(self, scores: Shape, k: Strided, v: Strided, dbias: Strided | None) -> None:
        self.rank = len(scores)
        *batch, heads, queries, self.keys = (1, *scores) if self.rank == 2 else scores
        key_heads = k.shape[-3] if self.rank > 2 else 1
        self._heads_per_key_head = heads // key_heads if key_heads else 1
        self._sizes = (*batch, key_heads, self._heads_per_key_head, queries)
        every = range(len(self._sizes))

        of_groups = [axis for axis in range(len(batch)) if k.shape[axis] != 1 or v.shape[axis] != 1]
        of_groups.append(len(batch))
        of_rows = [axis for axis in every if axis not in of_groups]

        broadcast = []  # the axes along which dbias is summed
        if dbias:
            strides = self._cut_heads(self.element_strides(dbias.shape), self._heads_per_key_head)
            broadcast = [axis for axis in every if strides[axis] == 0]
        # Groups that add to the same rows of dbias get neighbouring numbers.
        self._group_axes = sorted(of_groups, key=lambda axis: axis in broadcast)

        # So do rows, if dbias is large: it has a row for each query. Then no two splits need share one.
        self.has_dbias_by_query = dbias is not None and every[-1] not in broadcast
        sharers = [axis for axis in of_rows if axis in broadcast]
        self._row_axes = sorted(of_rows, key=lambda axis: self.has_dbias_by_query and axis in sharers)
        self.rows_per_dbias = maximum(self._count(sharers), 1) if self.has_dbias_by_query else 1
        self.splits_share_dbias = not self.has_dbias_by_query and self._count(sharers) > 1

        self.groups, self.rows = self._count(of_groups), self._count(self._row_axes)
        self.groups_per_dbias = self._count([axis for axis in of_groups if axis in broadcast])

    def _count(self, axes: list[int]) -> int:
        return math.prod(pick(self._sizes, axes))

    def _cut_heads(self, strides: tuple[int, ...], heads_per_step: int) -> tuple[int, ...]:
        *batch, head, query, last = (0, *strides) if self.rank == 2 else strides
        return (*batch, head * heads_per_step, head, query, last)

    def element_strides(self, shape: Shape) -> tuple[int, ...]:
        return broadcast_strides(shape, row_major_strides(shape), self.rank)

    def by_row(self, strides: tuple[int, ...], type_code: int = -1) -> Layout:
        """The layout of an array that has a row for each query."""
        cut = self._cut_heads(strides, self._heads_per_key_head)
        groups, rows = (walk(self._sizes, cut, axes) for axes in (self._group_axes, self._row_axes))
        return Layout(type_code, groups, rows, strides[-1])

    def by_key(self, strides: tuple[int, ...], type_code: int) -> Layout:
        """The layout of an array that has a row for each key."""
        groups = walk(self._sizes, self._cut_heads(strides, 1), self._group_axes)
        return Layout(type_code, groups, walk((self.keys,), strides[-2:-1]), strides[-1])
