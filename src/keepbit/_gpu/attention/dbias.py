"""The gradient of the bias. A program takes one tile of it, along all the scores that it is added to."""

import triton
import triton.language as tl

from keepbit._gpu.attention.gradients import load_terms, tile_gradients
from keepbit._gpu.attention.matrices import load_rows, matrix_of, row_products
from keepbit._gpu.attention.plan import Sharing
from keepbit._gpu.attention.scores import EACH_CALL, Inputs, any_along, draw_keep, read_masks, span_of
from keepbit._gpu.floats import store_float
from keepbit._gpu.launch import program_index, steps
from keepbit._gpu.philox import open_stream
from keepbit._gpu.walks import Rows, offset_of, places


@triton.jit(do_not_specialize=EACH_CALL)
def attention_dbias_kernel(
    first_program: tl.int64,
    inputs: Inputs,
    dy: Rows,
    row_terms: tl.tensor,
    dbias: Rows,
    sharing: Sharing,
    low: tl.int64,
    high: tl.int64,
    origin: tl.uint64,
    seed_pointer: tl.tensor | None,
    seed: tl.uint64,
    threshold: tl.uint64,
    SUMS_QUERIES: tl.constexpr,
    SUMS_KEYS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    stream = open_stream(origin, seed_pointer, seed, threshold)
    query_tiles, key_tiles = tl.cdiv(inputs.queries, FORM.queries), tl.cdiv(inputs.keys, FORM.keys)
    tiles_down, tiles_across = 1 if SUMS_QUERIES else query_tiles, 1 if SUMS_KEYS else key_tiles
    program = program_index(first_program, FORM.index)
    owner = offset_of(program // tiles_across // tiles_down, sharing.owners)
    own_query = program // tiles_across % tiles_down * FORM.queries + tl.arange(0, FORM.queries)
    own_first_key = program % tiles_across * FORM.keys

    total = tl.full((FORM.queries, FORM.keys), 0, tl.float32)
    for member in steps(sharing.member_count):
        sheet = owner + offset_of(member.to(FORM.index), sharing.members)
        for down in steps(query_tiles if SUMS_QUERIES else 1):
            span = span_of(inputs, sheet, own_query + down.to(FORM.index) * FORM.queries, low, high)
            is_query = span.query < inputs.queries
            for across in steps(key_tiles if SUMS_KEYS else 1):
                first_key = own_first_key + across.to(FORM.index) * FORM.keys
                key = first_key + tl.arange(0, FORM.keys)
                visible, bias = read_masks(inputs, span, key, True, FORM)
                if any_along(visible, None):
                    keep = draw_keep(inputs, stream, span, first_key, FORM)
                    q = load_rows(matrix_of(inputs.q, sheet), span.query, is_query, FORM.key_size)
                    k = load_rows(matrix_of(inputs.k, sheet), key, key < inputs.keys, FORM.key_size)
                    dy_rows = load_rows(matrix_of(dy, sheet), span.query, is_query, FORM.value_size)
                    v = load_rows(matrix_of(inputs.v, sheet), key, key < inputs.keys, FORM.value_size)
                    products, ddropped = row_products(q, k, FORM), row_products(dy_rows, v, FORM)
                    terms = load_terms(row_terms, span, inputs.queries)
                    total += tile_gradients(inputs, terms, products, ddropped, visible, bias, keep, FORM)[1]

    row, column = own_query[:, None], (own_first_key + tl.arange(0, FORM.keys))[None, :]
    if SUMS_QUERIES:
        total, row = tl.sum(total, 0, keep_dims=True), tl.zeros((1, 1), FORM.index)
    if SUMS_KEYS:
        total, column = tl.sum(total, 1, keep_dims=True), tl.zeros((1, 1), FORM.index)
    store_float(places(dbias, owner, row, column), total, (row < inputs.queries) & (column < inputs.keys))
