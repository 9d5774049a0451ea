"""What backward's kernels share: a few numbers for each query, and the gradient of a tile's logits.

    weights = exp(logits - row_max) / row_sum
    delta   = sum(dy * out) - dlse
    dlogits = weights * (dy @ v.T * keep * keep_scale - delta)

Each element of a gradient is summed by one program, in a fixed order, so no atomic addition is needed. The
price is that each kernel works out the tiles for itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from keepbit._gpu.attention.scores import Inputs, QuerySpans, form_logits, per_query, weigh


class RowTerms(NamedTuple):
    """The `dq` kernel leaves these for the others, in scratch of `(sheets, 3, Q)`."""

    row_max: tl.tensor
    inverse_sum: tl.tensor  # 0 for a query that sees nothing, and NaN if its output or `dy` is not finite
    delta: tl.tensor


@triton.jit
def store_terms(scratch: tl.tensor, span: QuerySpans, queries: tl.tensor, terms: RowTerms) -> None:
    for plane in tl.static_range(3):
        tl.store(
            scratch + (3 * span.sheet + plane) * queries + span.query, terms[plane], span.query < queries
        )


@triton.jit
def load_terms(scratch: tl.tensor, span: QuerySpans, queries: tl.tensor) -> RowTerms:
    pointers, is_query = scratch + 3 * span.sheet * queries + span.query, span.query < queries
    return RowTerms(
        tl.load(pointers, mask=is_query, other=0.0),
        tl.load(pointers + queries, mask=is_query, other=0.0),
        tl.load(pointers + 2 * queries, mask=is_query, other=0.0),
    )


@triton.jit
def tile_gradients(
    inputs: Inputs,
    terms: RowTerms,
    products: tl.tensor,
    ddropped: tl.tensor,
    visible: tl.tensor,
    bias: tl.tensor,
    keep: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """From `q @ k.T` and `dy @ v.T`: the kept weights, `dlogits`, and the slope of the soft cap."""
    logits, slope = form_logits(inputs, products, visible, bias)
    weights = weigh(logits, per_query(terms.row_max, FORM)) * per_query(terms.inverse_sum, FORM)
    minus_delta = per_query(-terms.delta, FORM)
    dlogits = weights * tl.where(keep, tl.fma(ddropped, inputs.keep_scale, minus_delta), minus_delta)
    return tl.where(visible & keep, weights, 0.0), tl.where(visible, dlogits, 0.0), slope
