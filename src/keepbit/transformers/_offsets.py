"""`cu_seq_lens_q` and `cu_seq_lens_k`: where each document starts, counted through the rows of the batch."""

import threading
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from keepbit.torch._arguments.indices import is_on_host
from keepbit.torch._functions.varlen import check_offsets
from keepbit.transformers._kinds import Kwargs, is_tower, parameters_of
from keepbit.transformers._ranges import Range

_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")
# An indexer reads the offsets itself.
_PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "indexed_attention")
# With these, an embedding holds its neighbours, or all the keys compete to be seen.
_SETTINGS_THAT_MIX = ("trigram_input", "keep_window_size")


class _Receipt(threading.local):
    def __init__(self) -> None:
        self.arrived = False  # whether offsets have reached attention, since a model was last given some


_RECEIPT = _Receipt()


def _refusal(model: nn.Module, why: str) -> NotImplementedError:
    return NotImplementedError(
        f"{type(model).__name__} cannot keep documents apart by cu_seq_lens_q and cu_seq_lens_k: {why}; "
        "leave them out, and give each document a padded row of its own"
    )


def _has_convolution(module: nn.Module) -> bool:
    """Along the tokens. A model inside this one answers for itself."""
    if isinstance(module, nn.Conv1d):
        return module.kernel_size != (1,)
    return any(_has_convolution(each) for each in module.children() if not isinstance(each, PreTrainedModel))


def _mixes_tokens(model: Any) -> bool:
    return (
        any(each not in _PLAIN_LAYERS for each in getattr(model.config, "layer_types", None) or ())
        or any(getattr(model.config, name, None) for name in _SETTINGS_THAT_MIX)
        or _has_convolution(model)
    )


def _counts_only_real_tokens(offsets: Any, mask: Any) -> bool:
    """Whether they cover some padding, and end before some real token."""
    if not all(isinstance(each, Tensor) and each.numel() and is_on_host(each) for each in (offsets, mask)):
        return False
    end = int(offsets.max())
    return mask.ndim == 2 and bool(not mask.flatten()[:end].all() and mask.flatten()[end:].any())


def has_offsets(kwargs: Kwargs) -> bool:
    return any(kwargs.get(name) is not None for name in _OFFSETS)


def admit_offsets(model: Any, given: Kwargs, kwargs: Kwargs) -> Kwargs:
    """Before a call that has them: the keywords with which it may go on."""
    if is_tower(model):  # They describe the text.
        return {name: value for name, value in kwargs.items() if name not in _OFFSETS}
    if "decoder_input_ids" in parameters_of(type(model)) or "encoder_hidden_states" in given:
        raise _refusal(model, "they could be the encoder's or the decoder's")
    if _mixes_tokens(model):
        raise _refusal(model, "it mixes tokens outside attention")
    if _counts_only_real_tokens(given.get("cu_seq_lens_k"), given.get("attention_mask")):
        raise _refusal(model, "they count padding too, and end before a token that attention_mask shows")
    _RECEIPT.arrived = False
    return kwargs


def check_arrival(model: Any) -> None:
    """After a call that had them."""
    if not _RECEIPT.arrived:
        raise _refusal(model, "it does not pass them on to attention")


def range_by_offsets(query: Tensor, key: Tensor, of_queries: Any, of_keys: Any, has_diagonal: bool) -> Range:
    """Each query sees its own document. One past the last offset sees nothing."""
    rows, queries, keys = query.shape[0], query.shape[-2], key.shape[-2]
    of_queries = check_offsets("cu_seq_lens_q", of_queries, rows * queries, query)
    of_keys = check_offsets("cu_seq_lens_k", of_keys, rows * keys, key, of_queries.shape[0])
    if has_diagonal and (queries != keys or (is_on_host(of_keys) and (of_queries != of_keys).any())):
        raise NotImplementedError(
            "cu_seq_lens_q and cu_seq_lens_k pack queries and keys differently, beside a mask or a causal "
            "pattern; pass the whole documents, with no cache"
        )
    tokens = torch.arange(rows * queries, device=query.device).view(rows, queries)
    after = torch.searchsorted(of_queries, tokens, right=True)
    own = Range(of_keys[(after - 1).clamp(min=0)], of_keys[after.clamp(max=of_keys.shape[0] - 1)])
    own = own.shifted(-keys * torch.arange(rows, device=query.device)[:, None])
    if rows > 1 and is_on_host(of_keys):
        leaves_row = (own.start < own.end) & ((own.start < 0) | (own.end > keys))
        if leaves_row.any():
            raise ValueError(
                f"cu_seq_lens_k has a document that runs from one row of {keys} tokens into the next; "
                "end a document at each row's end, or pack the batch into one row"
            )
    _RECEIPT.arrived = True
    return own
