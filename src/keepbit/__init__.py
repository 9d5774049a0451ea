"""One-bit dropout, safe masked softmax and fused attention, on NumPy arrays.

`keepbit.torch` and `keepbit.jax` have the same operators, with the same masks.
"""

from keepbit._contract.bitmask import BitMask
from keepbit._contract.shard import Shard
from keepbit._cpu.threads.teams import get_num_threads, set_num_threads
from keepbit._numpy.attention import attention, attention_backward
from keepbit._numpy.choice import (
    masked_entropy,
    masked_entropy_backward,
    masked_log_prob,
    masked_log_prob_backward,
    masked_sample,
)
from keepbit._numpy.dropout import apply_mask, dropout, dropout_add, dropout_backward, keep_mask
from keepbit._numpy.graph import (
    graph_attention,
    graph_attention_backward,
    segment_softmax,
    segment_softmax_backward,
)
from keepbit._numpy.softmax import (
    masked_log_softmax,
    masked_log_softmax_backward,
    masked_softmax,
    masked_softmax_backward,
)

__version__ = "0.2.0"

__all__ = [
    "BitMask",
    "Shard",
    "apply_mask",
    "attention",
    "attention_backward",
    "dropout",
    "dropout_add",
    "dropout_backward",
    "get_num_threads",
    "graph_attention",
    "graph_attention_backward",
    "keep_mask",
    "masked_entropy",
    "masked_entropy_backward",
    "masked_log_prob",
    "masked_log_prob_backward",
    "masked_log_softmax",
    "masked_log_softmax_backward",
    "masked_sample",
    "masked_softmax",
    "masked_softmax_backward",
    "segment_softmax",
    "segment_softmax_backward",
    "set_num_threads",
]
