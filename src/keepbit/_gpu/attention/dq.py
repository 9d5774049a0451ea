"""The first kernel of backward. A program takes one tile of queries along the keys that they see."""

import triton
import triton.language as tl

from keepbit._gpu.attention.forward import locate_queries
from keepbit._gpu.attention.gradients import RowTerms, store_terms, tile_gradients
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
from keepbit._gpu.attention.scores import EACH_CALL, Inputs, draw_keep, read_masks, weigh
from keepbit._gpu.attention.sweeps import sweep_keys, tile_at
from keepbit._gpu.floats import is_finite, load_float
from keepbit._gpu.launch import program_index, steps
from keepbit._gpu.philox import open_stream
from keepbit._gpu.walks import Rows, places


@triton.jit(do_not_specialize=EACH_CALL)
def attention_dq_kernel(
    first_program: tl.int64,
    inputs: Inputs,
    out: Rows,
    stats: tl.tensor,
    dy: Rows,
    dlse: tl.tensor | None,
    dq: Rows,
    dsinks: tl.tensor | None,
    row_terms: tl.tensor,
    reaches: tl.tensor | None,
    low: tl.int64,
    high: tl.int64,
    origin: tl.uint64,
    seed_pointer: tl.tensor | None,
    seed: tl.uint64,
    threshold: tl.uint64,
    FORM: tl.constexpr,
) -> None:
    """Also writes `row_terms`, and into `reaches` the first key and the end of the keys of each tile."""
    STORED: tl.constexpr = dq.pointer.dtype.element_ty
    stream = open_stream(origin, seed_pointer, seed, threshold)
    span = locate_queries(inputs, program_index(first_program, FORM.index), low, high, FORM)
    is_query = span.query < inputs.queries
    sweep = sweep_keys(inputs, span, FORM)
    if reaches is not None:
        tile = span.sheet * tl.cdiv(inputs.queries, FORM.queries) + tl.min(span.query) // FORM.queries
        tl.store(reaches + 2 * tile, sweep.first)
        tl.store(reaches + 2 * tile + 1, sweep.end)

    row = span.sheet * inputs.queries + span.query
    row_max = tl.load(stats + 2 * row, mask=is_query, other=0.0)
    row_sum = tl.load(stats + 2 * row + 1, mask=is_query, other=0.0)
    sees = row_sum != 0
    q = load_rows(matrix_of(inputs.q, span.sheet), span.query, is_query, FORM.key_size)
    dy_rows = load_rows(matrix_of(dy, span.sheet), span.query, is_query, FORM.value_size)
    out_rows = load_rows(matrix_of(out, span.sheet), span.query, is_query, FORM.value_size)
    delta = tl.where(sees, tl.sum(dy_rows.to(tl.float32) * out_rows.to(tl.float32), 1), 0.0)
    if dlse is not None:
        delta -= tl.load(dlse + row, mask=is_query, other=0.0)
    inverse_sum = tl.where(is_finite(delta), 1.0 / row_sum, float("nan"))
    terms = RowTerms(row_max, tl.where(sees, inverse_sum, 0.0), delta)
    store_terms(row_terms, span, inputs.queries, terms)
    if dsinks is not None:
        sink = load_float(places(inputs.sinks, span.sheet, 0, 0), None, tl.float32)
        sink_weight = weigh(sink, row_max) * tl.where(sees, terms.inverse_sum, 1.0)
        tl.store(dsinks + row, tl.where(sink_weight == 0, 0.0, -sink_weight * delta), mask=is_query)

    keys, values = matrix_of(inputs.k, span.sheet), matrix_of(inputs.v, span.sheet)
    total = tl.full((FORM.queries, padded(FORM.key_size)), 0, tl.float32)
    for EDGE in tl.static_range(1 if FORM.has_masks else 0, 2):
        for step in steps(sweep.edge_tiles if EDGE else sweep.full_tiles):
            first_key, key, inside = tile_at(sweep, step, FORM.keys, EDGE)
            visible, bias = read_masks(inputs, span, key, EDGE, FORM)
            keep = draw_keep(inputs, stream, span, first_key, FORM)
            k = load_rows(keys, key, inside, FORM.key_size)
            v = load_rows(values, key, inside, FORM.value_size)
            products, ddropped = row_products(q, k, FORM), row_products(dy_rows, v, FORM)
            _, dlogits, slope = tile_gradients(inputs, terms, products, ddropped, visible, bias, keep, FORM)
            if EDGE and (FORM.has_bounds or FORM.has_masks):
                k = only_finite(k)
            total = add_weighted_rows(total, dlogits * slope, k, STORED, FORM)
    results = only_rows(total * inputs.scale, sees)
    store_rows(matrix_of(dq, span.sheet), span.query, is_query, results, FORM.key_size)
