"""The gradients of the keys and values. A program takes one tile of keys along every query that sees them.

Its tiles have a row for each key, so that the weights enter the last two products from the registers.
"""

import triton
import triton.language as tl

from keepbit._gpu.attention.gradients import load_terms, tile_gradients
from keepbit._gpu.attention.matrices import (
    add_weighted_rows,
    load_rows,
    matrix_of,
    only_finite,
    only_rows,
    padded,
    row_products,
    store_rows,
)
from keepbit._gpu.attention.plan import Sharing
from keepbit._gpu.attention.scores import EACH_CALL, Inputs, any_along, draw_keep, read_masks, span_of
from keepbit._gpu.attention.sweeps import Sweep, plan_sweep, tile_at
from keepbit._gpu.launch import program_index, steps
from keepbit._gpu.philox import open_stream
from keepbit._gpu.walks import Rows, offset_of

_SCAN = tl.constexpr(256)


@triton.jit
def _sweep_queries(
    inputs: Inputs,
    reaches: tl.tensor | None,
    sheet: tl.tensor,
    first_key: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    REACH_QUERIES: tl.constexpr,
    FORM: tl.constexpr,
) -> Sweep:
    """Given `reaches`, from the first to the last of `dq`'s tiles that reached these keys."""
    low, high = low.to(FORM.index), high.to(FORM.index)
    last_key = tl.minimum(first_key + FORM.keys, inputs.keys) - 1
    first, end = tl.maximum(first_key - high, 0), tl.minimum(last_key - low + 1, inputs.queries)
    if reaches is not None:
        tiles = tl.cdiv(inputs.queries, REACH_QUERIES)
        first_tile, end_tile = tl.zeros_like(first) + tiles, tl.zeros_like(first)
        for step in steps(tl.cdiv(tiles, _SCAN)):
            tile = (step * _SCAN + tl.arange(0, _SCAN)).to(FORM.index)
            reach = reaches + 2 * (sheet * tiles + tile)
            meets = tl.load(reach, mask=tile < tiles, other=0) <= last_key
            meets &= tl.load(reach + 1, mask=tile < tiles, other=0) > first_key
            first_tile = tl.minimum(first_tile, tl.min(tl.where(meets, tile, tiles)))
            end_tile = tl.maximum(end_tile, tl.max(tl.where(meets, tile + 1, 0)))
        first, end = tl.maximum(first, first_tile * REACH_QUERIES), tl.minimum(end, end_tile * REACH_QUERIES)
    full_end = tl.minimum(first_key - low + 1, inputs.queries)
    return plan_sweep(first, end, last_key - high, full_end, FORM.queries, FORM.has_bounds or FORM.has_masks)


@triton.jit(do_not_specialize=EACH_CALL)
def attention_dk_dv_kernel(
    first_program: tl.int64,
    inputs: Inputs,
    dy: Rows,
    row_terms: tl.tensor,
    reaches: tl.tensor | None,
    dk: Rows,
    dv: Rows,
    sharing: Sharing,
    low: tl.int64,
    high: tl.int64,
    origin: tl.uint64,
    seed_pointer: tl.tensor | None,
    seed: tl.uint64,
    threshold: tl.uint64,
    REACH_QUERIES: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    STORED: tl.constexpr = dk.pointer.dtype.element_ty
    HAS_GAPS: tl.constexpr = FORM.has_bounds or FORM.has_masks
    stream = open_stream(origin, seed_pointer, seed, threshold)
    program, tiles = program_index(first_program, FORM.index), tl.cdiv(inputs.keys, FORM.keys)
    owner, first_key = offset_of(program // tiles, sharing.owners), program % tiles * FORM.keys
    key = first_key + tl.arange(0, FORM.keys)
    is_key = key < inputs.keys
    k = load_rows(matrix_of(inputs.k, owner), key, is_key, FORM.key_size)
    v = load_rows(matrix_of(inputs.v, owner), key, is_key, FORM.value_size)

    dk_total = tl.full((FORM.keys, padded(FORM.key_size)), 0, tl.float32)
    dv_total = tl.full((FORM.keys, padded(FORM.value_size)), 0, tl.float32)
    seen = tl.full((FORM.keys,), 0, tl.int1)
    for member in steps(sharing.member_count):
        sheet = owner + offset_of(member.to(FORM.index), sharing.members)
        queries, gradients = matrix_of(inputs.q, sheet), matrix_of(dy, sheet)
        sweep = _sweep_queries(inputs, reaches, sheet, first_key, low, high, REACH_QUERIES, FORM)
        seen |= sweep.full_tiles > 0
        for EDGE in tl.static_range(1 if HAS_GAPS else 0, 2):
            for step in steps(sweep.edge_tiles if EDGE else sweep.full_tiles):
                _, query, inside = tile_at(sweep, step, FORM.queries, EDGE)
                span = span_of(inputs, sheet, query, low, high)
                visible, bias = read_masks(inputs, span, key, EDGE, FORM)
                if EDGE:
                    seen |= any_along(visible, 1)
                keep = draw_keep(inputs, stream, span, first_key, FORM)
                terms = load_terms(row_terms, span, inputs.queries)
                q = load_rows(queries, query, inside, FORM.key_size)
                dy_rows = load_rows(gradients, query, inside, FORM.value_size)
                if HAS_GAPS:  # a NaN `inverse_sum` still reaches the keys that its query sees
                    is_sound = terms.inverse_sum > 0
                    q, dy_rows = only_rows(q, is_sound), only_rows(dy_rows, is_sound)
                products, ddropped = row_products(k, q, FORM), row_products(v, dy_rows, FORM)
                kept, dlogits, slope = tile_gradients(
                    inputs, terms, products, ddropped, visible, bias, keep, FORM
                )
                dv_total = add_weighted_rows(dv_total, kept, dy_rows, STORED, FORM)
                if inputs.softcap is not None:  # an infinite query has finite logits, and no slope
                    q = only_finite(q)
                dk_total = add_weighted_rows(dk_total, dlogits * slope, q, STORED, FORM)
    store_rows(matrix_of(dk, owner), key, is_key, only_rows(dk_total * inputs.scale, seen), FORM.key_size)
    store_rows(
        matrix_of(dv, owner), key, is_key, only_rows(dv_total * inputs.keep_scale, seen), FORM.value_size
    )
