"""One-bit dropout, safe masked softmax and fused attention on CPU and CUDA tensors, with autograd."""

from keepbit import BitMask, Shard, get_num_threads, set_num_threads
from keepbit._contract.extras import needs_extra as _needs_extra

with _needs_extra("torch", "torch"):
    from keepbit.torch._attention import attention
    from keepbit.torch._categorical import MaskedCategorical
    from keepbit.torch._channels import drop_path, dropout1d, dropout2d, dropout3d
    from keepbit.torch._choice import masked_entropy, masked_log_prob, masked_sample
    from keepbit.torch._dropout import dropout, dropout_add, dropout_linear
    from keepbit.torch._graph_attention import graph_attention, segment_softmax
    from keepbit.torch._masks import apply_mask, keep_mask
    from keepbit.torch._modules import Dropout, Dropout1d, Dropout2d, Dropout3d, DropPath
    from keepbit.torch._patching import (  # noqa: F401  Pickles name these.
        Site,
        _CoveredForward,
        _restore_patched,
        coverage,
        mc_dropout,
        patch,
        unpatch,
    )
    from keepbit.torch._sdpa import scaled_dot_product_attention
    from keepbit.torch._seeds import draw_seed
    from keepbit.torch._softmax import masked_log_softmax, masked_softmax
    from keepbit.torch._varlen import varlen_attn

__all__ = [
    "BitMask",
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "MaskedCategorical",
    "Shard",
    "Site",
    "apply_mask",
    "attention",
    "coverage",
    "draw_seed",
    "drop_path",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "dropout_add",
    "dropout_linear",
    "get_num_threads",
    "graph_attention",
    "keep_mask",
    "masked_entropy",
    "masked_log_prob",
    "masked_log_softmax",
    "masked_sample",
    "masked_softmax",
    "mc_dropout",
    "patch",
    "scaled_dot_product_attention",
    "segment_softmax",
    "set_num_threads",
    "unpatch",
    "varlen_attn",
]
