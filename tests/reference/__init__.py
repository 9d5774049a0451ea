"""keepbit's operators in plain NumPy, with the NumPy API's argument names.

They round where the contract rounds and otherwise work in float64. They check no argument and import
nothing of keepbit; a `shard` is anything with `.shape` and `.start`.
"""

from tests.reference.attention import (
    attention,
    attention_backward,
    attention_conditioning,
    attention_lse,
    lse_conditioning,
)
from tests.reference.dropout import apply_mask, dropout, dropout_add
from tests.reference.dtypes import BFLOAT16, FLOATS, compute_type, finfo, promoted_type
from tests.reference.softmax import (
    masked_log_softmax,
    masked_log_softmax_backward,
    masked_softmax,
    masked_softmax_backward,
    sum_to_shape,
    visible,
)
from tests.reference.stream import keep_at, keep_mask, pack, philox, uniform_at

__all__ = [
    "BFLOAT16",
    "FLOATS",
    "apply_mask",
    "attention",
    "attention_backward",
    "attention_conditioning",
    "attention_lse",
    "compute_type",
    "dropout",
    "dropout_add",
    "finfo",
    "keep_at",
    "keep_mask",
    "lse_conditioning",
    "masked_log_softmax",
    "masked_log_softmax_backward",
    "masked_softmax",
    "masked_softmax_backward",
    "pack",
    "philox",
    "promoted_type",
    "sum_to_shape",
    "uniform_at",
    "visible",
]
