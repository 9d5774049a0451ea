"""Attention's forward pass. A program takes one tile of queries along the keys that they see.

It keeps each row's running maximum and sum, and rescales its output as the maximum rises.
"""

import triton
import triton.language as tl

from keepbit._gpu.attention.matrices import (
    add_weighted_rows,
    load_rows,
    matrix_of,
    only_rows,
    padded,
    row_products,
    store_rows,
)
from keepbit._gpu.attention.scores import (
    EACH_CALL,
    Inputs,
    QuerySpans,
    any_along,
    draw_keep,
    form_logits,
    read_masks,
    span_of,
    weigh,
)
from keepbit._gpu.attention.sweeps import sweep_keys, tile_at
from keepbit._gpu.floats import LOWEST_FLOAT32, is_finite, load_float
from keepbit._gpu.launch import program_index, steps
from keepbit._gpu.philox import open_stream
from keepbit._gpu.walks import Rows, places


@triton.jit
def locate_queries(
    inputs: Inputs, program: tl.tensor, low: tl.tensor, high: tl.tensor, FORM: tl.constexpr
) -> QuerySpans:
    """The last queries go first: under a causal mask they take longest, and short programs fill the end."""
    tiles = tl.cdiv(inputs.queries, FORM.queries)
    first_query = (tiles - 1 - program % tiles) * FORM.queries
    return span_of(inputs, program // tiles, first_query + tl.arange(0, FORM.queries), low, high)


@triton.jit(do_not_specialize=EACH_CALL)
def attention_kernel(
    first_program: tl.int64,
    inputs: Inputs,
    out: Rows,
    stats: tl.tensor,
    lse: tl.tensor | None,
    low: tl.int64,
    high: tl.int64,
    origin: tl.uint64,
    seed_pointer: tl.tensor | None,
    seed: tl.uint64,
    threshold: tl.uint64,
    FORM: tl.constexpr,
) -> None:
    STORED: tl.constexpr = out.pointer.dtype.element_ty
    stream = open_stream(origin, seed_pointer, seed, threshold)
    span = locate_queries(inputs, program_index(first_program, FORM.index), low, high, FORM)
    is_query = span.query < inputs.queries
    sweep = sweep_keys(inputs, span, FORM)
    q = load_rows(matrix_of(inputs.q, span.sheet), span.query, is_query, FORM.key_size)
    keys, values = matrix_of(inputs.k, span.sheet), matrix_of(inputs.v, span.sheet)

    # A maximum above -inf leaves the weights of a row that has seen nothing at 0.
    row_max = tl.full((FORM.queries,), LOWEST_FLOAT32, tl.float32)
    row_sum = tl.full((FORM.queries,), 0, tl.float32)
    total = tl.full((FORM.queries, padded(FORM.value_size)), 0, tl.float32)
    for EDGE in tl.static_range(1 if FORM.has_masks else 0, 2):
        for step in steps(sweep.edge_tiles if EDGE else sweep.full_tiles):
            first_key, key, inside = tile_at(sweep, step, FORM.keys, EDGE)
            visible, bias = read_masks(inputs, span, key, EDGE, FORM)
            keep = draw_keep(inputs, stream, span, first_key, FORM)
            k = load_rows(keys, key, inside, FORM.key_size)
            products, v = row_products(q, k, FORM), load_rows(values, key, inside, FORM.value_size)
            if EDGE and (FORM.has_bounds or FORM.has_masks):  # a band alone leaves no gaps in a sweep
                # A value that is not finite shows in its scores, so it spoils only the rows that see it.
                is_spoiled = any_along(~is_finite(v), 1)
                products = tl.where(is_spoiled[None, :], float("nan"), products)
                v = only_rows(v, ~is_spoiled)
            logits = form_logits(inputs, products, visible, bias)[0]
            tile_max = tl.max(logits, 1)
            new_max = tl.where(tile_max > row_max, tile_max, row_max)
            weights, correction = weigh(logits, new_max[:, None]), weigh(row_max, new_max)
            row_max, row_sum = new_max, tl.fma(row_sum, correction, tl.sum(weights, 1))
            dropped = tl.where(keep, weights, 0.0)
            total = add_weighted_rows(total * correction[:, None], dropped, v, STORED, FORM)

    sees = row_sum != 0
    share = tl.full((FORM.queries,), inputs.keep_scale, tl.float32)
    if inputs.sinks is not None:
        sink = load_float(places(inputs.sinks, span.sheet, 0, 0), None, tl.float32)
        with_sink = tl.where(sink > row_max, sink, row_max)
        shrink = weigh(row_max, with_sink)
        row_max, row_sum, share = with_sink, tl.fma(row_sum, shrink, weigh(sink, with_sink)), share * shrink
    # A NaN row whose weights were all dropped gives zeros too.
    results = tl.where(sees[:, None] & (total != 0), total * (share / row_sum)[:, None], 0.0)
    store_rows(matrix_of(out, span.sheet), span.query, is_query, results, FORM.value_size)
    row = span.sheet * inputs.queries + span.query
    tl.store(stats + 2 * row, row_max, mask=is_query)
    tl.store(stats + 2 * row + 1, tl.where(sees, row_sum, 0.0), mask=is_query)
    if lse is not None:
        tl.store(lse + row, row_max + tl.log(row_sum), mask=is_query)
