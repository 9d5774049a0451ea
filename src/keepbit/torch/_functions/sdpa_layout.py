"""How PyTorch's attention lays out its result on the CPU, which code that calls `view` on it relies on."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from keepbit.torch._private.dispatch import attention_backend_for


def _fuses(query_shape: tuple[int, ...], key_shape: tuple[int, ...]) -> bool:
    query, key = (torch.empty(shape, device="cpu") for shape in (query_shape, key_shape))
    return attention_backend_for(query, key, key) == SDPBackend.FLASH_ATTENTION.value


# These differ between releases, and the compiler cannot ask at the call.
_FUSED_RANKS = (3, 4) if _fuses((1, 1, 1), (1, 1, 1)) else (4,)
_FUSES_ONE_KEY_HEAD = _fuses((1, 2, 1, 1), (1, 1, 1, 1))


def pytorch_keeps_query_order(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> bool:
    """PyTorch's fused kernel gives its result in `query`'s order. Any other call's is contiguous."""
    rank = query.ndim
    if rank not in _FUSED_RANKS or key.ndim != rank or value.ndim != rank:
        return False
    heads, groups = query.shape[-3], key.shape[-3]
    return (
        (torch.compiler.is_dynamo_compiling() or torch.backends.cuda.flash_sdp_enabled())
        and query.shape[:-3] == key.shape[:-3] == value.shape[:-3]
        and groups == value.shape[-3]
        and (groups == heads or enable_gqa or (groups == 1 and _FUSES_ONE_KEY_HEAD))
        and query.shape[-1] == value.shape[-1]
        and all(tensor.stride(-1) == 1 for tensor in (query, key, value))
        and (mask is None or (mask.ndim in (2, rank) and not mask.requires_grad))
    )
