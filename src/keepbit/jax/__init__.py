"""keepbit's operators on JAX arrays. They work under `jit`, `grad`, `jvp`, `vmap` and sharding."""

from keepbit._contract.bitmask import BitMask
from keepbit._contract.extras import needs_extra as _needs_extra
from keepbit._contract.shard import Shard

with _needs_extra("jax", "jax"):
    from keepbit.jax._attention import attention
    from keepbit.jax._choice import masked_entropy, masked_log_prob, masked_sample
    from keepbit.jax._dot_product_attention import dot_product_attention
    from keepbit.jax._dropout import apply_mask, dropout, dropout_add, keep_mask
    from keepbit.jax._graph import graph_attention, segment_softmax
    from keepbit.jax._softmax import masked_log_softmax, masked_softmax

__all__ = [
    "BitMask",
    "Shard",
    "apply_mask",
    "attention",
    "dot_product_attention",
    "dropout",
    "dropout_add",
    "graph_attention",
    "keep_mask",
    "masked_entropy",
    "masked_log_prob",
    "masked_log_softmax",
    "masked_sample",
    "masked_softmax",
    "segment_softmax",
]
