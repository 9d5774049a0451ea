"""One-bit dropout, safe masked softmax and fused attention on PyTorch's tensors, with autograd."""

import sys as _sys

from keepbit import BitMask, Shard, get_num_threads, set_num_threads
from keepbit._contract.extras import needs_extra as _needs_extra

with _needs_extra("torch", "torch"):
    from keepbit.torch._arguments.seeds import draw_seed
    from keepbit.torch._functions.attention import attention
    from keepbit.torch._functions.channels import drop_path, dropout1d, dropout2d, dropout3d
    from keepbit.torch._functions.choice import masked_entropy, masked_log_prob, masked_sample
    from keepbit.torch._functions.distributions import MaskedCategorical, MaskedMultiCategorical
    from keepbit.torch._functions.dropout import dropout, dropout_add
    from keepbit.torch._functions.graphs import graph_attention, segment_softmax
    from keepbit.torch._functions.linear import dropout_linear
    from keepbit.torch._functions.masks import apply_mask, keep_mask
    from keepbit.torch._functions.modules import Dropout, Dropout1d, Dropout2d, Dropout3d, DropPath
    from keepbit.torch._functions.sdpa import scaled_dot_product_attention
    from keepbit.torch._functions.softmax import masked_log_softmax, masked_softmax
    from keepbit.torch._functions.varlen import varlen_attn
    from keepbit.torch._patching import (  # noqa: F401  Pickles name these.
        Site,
        _CoveredForward,
        _restore_patched,
        coverage,
        mc_dropout,
        patch,
        unpatch,
    )

__all__ = [
    "BitMask",
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "MaskedCategorical",
    "MaskedMultiCategorical",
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

# A pickle names the module of each class and function that it holds, and only this one will never move.
for _name in __all__:
    if globals()[_name].__module__.startswith(f"{__name__}._"):
        globals()[_name].__module__ = __name__
for _name in "attention channels choice dropout graph_attention masks sdpa seeds softmax varlen".split():  # noqa: SIM905
    _sys.modules[f"{__name__}._{_name}"] = _sys.modules[__name__]  # as earlier releases' pickles name it
