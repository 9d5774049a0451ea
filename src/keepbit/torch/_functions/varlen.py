"""PyTorch's `varlen_attn`, read as a call of `attention` with `starts` and `lengths`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from keepbit._contract.arrays import check_integers
from keepbit._contract.scalars import check_flag, check_integer
from keepbit.torch._arguments.indices import checked
from keepbit.torch._arguments.seeds import Seed
from keepbit.torch._arguments.tensors import check_beside, check_tensor, info
from keepbit.torch._functions.attention import attention
from keepbit.torch._functions.observers import announce


def _check_counts(name: str, counts: Any, size: int | None = None) -> Tensor:
    """Return them as int64."""
    check_tensor(name, counts)
    check_integers(name, info(counts))
    if counts.ndim != 1 or (counts.shape[0] < 1 if size is None else counts.shape[0] != size):
        wanted = "(sequences + 1,)" if size is None else f"({size},), to go with cu_seq_q"
        raise ValueError(f"{name} has shape {tuple(counts.shape)}; it must be {wanted}")
    return counts.to(torch.int64)


def check_offsets(name: str, offsets: Any, tokens: int, like: Tensor, size: int | None = None) -> Tensor:
    """Return them as int64, on the device of `like`."""
    offsets = checked(name, _check_counts(name, offsets, size), tokens, "packing")
    return offsets.to(like.device, non_blocking=offsets.is_cpu)


def _check_window(window_size: Any) -> list[int]:
    if not isinstance(window_size, (tuple, list)):
        raise TypeError(f"window_size is {window_size!r}; it must be (left, right)")
    sides = [check_integer("a side of window_size", side) for side in window_size]
    if len(sides) != 2 or any(side < -1 for side in sides):
        raise ValueError(f"window_size is {window_size!r}; it must be (left, right), with -1 for no limit")
    return sides


def _bounds(
    tokens: int, cu_seq_q: Tensor, first_keys: Tensor, end_keys: Tensor, left: int, right: int
) -> tuple[Tensor, Tensor]:
    """Each query's `starts` and `lengths`, among all the keys."""
    queries = torch.arange(tokens, device=cu_seq_q.device)
    # Queries past the last offset fall into one more sequence, which has no keys.
    ends_seen = torch.zeros(tokens + 1, dtype=torch.int64, device=queries.device)
    ends = cu_seq_q[1:].clamp(0, tokens)
    sequence = ends_seen.scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]
    start, end, end_query = (
        torch.cat([each, cu_seq_q.new_zeros(1)])[sequence] for each in (first_keys, end_keys, cu_seq_q[1:])
    )
    diagonal = queries + end - end_query  # it ends at the sequence's lower right corner
    starts = start if left < 0 else torch.maximum(start, diagonal - min(left, 2**62))
    return starts, end if right < 0 else torch.minimum(end, diagonal + min(right, 2**62) + 1)


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    dropout_p: float = 0.0,
    seed: Seed | None = None,
) -> Any:
    """`torch.nn.attention.varlen.varlen_attn`, on the CPU too, and with dropout.

    It computes `attention` over all the packed tokens, with each sequence seeing only its own keys. The
    dropout mask therefore has shape `(H, Tq, Tk)`. Tokens past the last offset give zeros.

    Args:
        query: `(Tq, H, D)`: the sequences, end to end. The result is `(Tq, H, E)`.
        key: `(Tk, G, D)`.
        value: `(Tk, G, E)`.
        cu_seq_q: Where each sequence's queries start, and then where the last ends.
        cu_seq_k: The same for the keys. None means `cu_seq_q`.
        max_q: Not needed, and ignored. So are `max_k` and `num_splits`.
        return_aux: With `AuxRequest(lse=True)`, return `(out, lse)`, where `lse` is `(H, Tq)`.
        window_size: How far left and right of the diagonal is visible, or -1 for no limit. The diagonal ends
            at each sequence's lower right corner, and `(-1, 0)` is causal.
        enable_gqa: Let `G` be less than `H`.
        seqused_k: How many of each sequence's keys are in use.
        block_table: A paged cache is not supported.
        dropout_p: The chance to drop a weight. It applies in eval too: pass 0 there.
    """
    if block_table is not None:
        raise NotImplementedError(
            "block_table is given, but there is no paged cache; pack the keys end to end"
        )
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.ndim != 3:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be (tokens, heads, size)")
    check_beside("query", query, key=key, value=value)
    if not check_flag("enable_gqa", enable_gqa) and key.shape[1] != query.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; pass enable_gqa=True")
    if return_aux is not None and not hasattr(return_aux, "lse"):
        raise TypeError(
            f"return_aux is {return_aux!r}; it must be torch.nn.attention.varlen's AuxRequest or None"
        )
    left, right = _check_window(window_size)
    given_k = cu_seq_q if cu_seq_k is None else cu_seq_k
    cu_seq_q = check_offsets("cu_seq_q", cu_seq_q, query.shape[0], query)
    cu_seq_k = check_offsets("cu_seq_k", given_k, key.shape[0], key, cu_seq_q.shape[0])
    first_keys, end_keys = cu_seq_k[:-1], cu_seq_k[1:]
    if seqused_k is not None:
        used = _check_counts("seqused_k", seqused_k, end_keys.shape[0]).to(query.device)
        end_keys = first_keys + torch.minimum(used.clamp(min=0), end_keys - first_keys)
    starts, lengths = _bounds(query.shape[0], cu_seq_q, first_keys, end_keys, left, right)
    with_lse = return_aux is not None and bool(return_aux.lse)
    announce("varlen_attn")
    result = attention(
        *(tensor.transpose(0, 1) for tensor in (query, key, value)),
        starts=starts[None],
        lengths=lengths[None],
        scale=scale,
        dropout_p=dropout_p,
        seed=seed,
        return_lse=with_lse,
    )
    out = (result[0] if with_lse else result).transpose(0, 1)
    return (out, result[1]) if with_lse else out
