"""The tiles that a program visits, along the keys or along the queries.

In a full tile every query sees every key, so nothing is tested. The others are edge tiles. Each kind has a
loop of its own, and tiles that lie wholly outside the band and the bounds are in neither.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from keepbit._gpu.attention.scores import Inputs, QuerySpans, any_along, read_masks


class Sweep(NamedTuple):
    first: tl.tensor  # nothing is visible before this position, or from `end` on
    end: tl.tensor
    first_tile: tl.tensor
    first_full_tile: tl.tensor
    full_tiles: tl.tensor
    edge_tiles: tl.tensor


@triton.jit
def plan_sweep(
    first: tl.tensor,
    end: tl.tensor,
    full_first: tl.tensor,
    full_end: tl.tensor,
    STEP: tl.constexpr,
    ONLY_EDGES: tl.constexpr,
) -> Sweep:
    """Everything is visible from `full_first` up to `full_end`, unless `ONLY_EDGES`."""
    first_tile = first // STEP
    end_tile = tl.where(first < end, (end + STEP - 1) // STEP, first_tile)
    first_full = tl.minimum(tl.maximum((full_first + STEP - 1) // STEP, first_tile), end_tile)
    full_tiles = tl.maximum(tl.minimum(full_end // STEP, end_tile) - first_full, 0)
    if ONLY_EDGES:
        full_tiles = tl.zeros_like(full_tiles)
    return Sweep(first, end, first_tile, first_full, full_tiles, end_tile - first_tile - full_tiles)


@triton.jit
def _is_hidden(inputs: Inputs, span: QuerySpans, key: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Whether the masks hide the whole tile that holds `key`."""
    keys = key // FORM.keys * FORM.keys + tl.arange(0, FORM.keys)
    return ~any_along(read_masks(inputs, span, keys, True, FORM)[0], None)


@triton.jit
def sweep_keys(inputs: Inputs, span: QuerySpans, FORM: tl.constexpr) -> Sweep:
    """For a tile's queries."""
    start, stop, keys = span.start, span.stop, inputs.keys
    sees, is_query = start < stop, span.query < inputs.queries
    first, end = tl.min(tl.where(sees, start, keys)), tl.max(tl.where(sees, stop, 0))
    if inputs.where is not None:
        # Only the ends are trimmed. Loads under an `if` in the loop itself could not be asynchronous.
        while (first < end) & _is_hidden(inputs, span, first, FORM):
            first = (first // FORM.keys + 1) * FORM.keys
        while (first < end) & _is_hidden(inputs, span, tl.maximum(end - 1, 0), FORM):
            end = (end - 1) // FORM.keys * FORM.keys
    full_first, full_end = tl.max(tl.where(is_query, start, 0)), tl.min(tl.where(is_query, stop, keys))
    return plan_sweep(first, end, full_first, full_end, FORM.keys, FORM.has_masks)


@triton.jit
def tile_at(sweep: Sweep, step: tl.tensor, STEP: tl.constexpr, EDGE: tl.constexpr) -> tl.tuple:
    """The first position of a loop's tile, all its positions, and which of them lie inside the sweep."""
    if EDGE:
        tile = sweep.first_tile + step
        tile += tl.where(tile < sweep.first_full_tile, 0, sweep.full_tiles)
    else:
        tile = sweep.first_full_tile + step
    first = tile * STEP
    position = first + tl.arange(0, STEP)
    inside = (position >= sweep.first) & (position < sweep.end) if EDGE else tl.full((STEP,), 1, tl.int1)
    return first, position, inside
