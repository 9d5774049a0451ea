"""Dropout of whole channels and whole samples: `dropout` with shared axes."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keepbit._contract.arrays import check_float
from keepbit._contract.dropout import DropoutOptions
from keepbit._contract.scalars import check_flag
from keepbit._contract.shard import Shard
from keepbit.torch._arguments.seeds import Seed
from keepbit.torch._arguments.tensors import (
    OperandError,
    check_tensor,
    is_dtensor,
    refuse_keywords,
    type_name,
)
from keepbit.torch._functions.distributed import on_dtensors
from keepbit.torch._functions.dropout import draw_for, drop, dropout, namesake_probability
from keepbit.torch._functions.namesakes import left_to_pytorch
from keepbit.torch._functions.observers import announce, note_call
from keepbit.torch._runtime.masks import apply_bits, draw_bits


def _first_shared_axis(name: str, rank: int) -> int:
    """The one after the channels, as PyTorch's function of this name reads the rank."""
    if name == "dropout1d":
        if rank not in (2, 3):
            raise OperandError(f"input has {rank} axes; dropout1d takes (C, L) or (N, C, L)")
        return rank - 1
    batched = 4 if name == "dropout2d" else 5
    if rank not in (4, batched) and not torch.compiler.is_compiling():  # a warning would break the graph
        meaning = f"PyTorch has deprecated any but {batched - 1} or {batched}, so use dropout instead"
        if (name, rank) == ("dropout2d", 3):
            meaning = "like PyTorch, it reads them as (N, C, L); dropout1d says so clearly"
        warnings.warn(f"{name} got an input with {rank} axes; {meaning}", stacklevel=4)
    return 2 if name == "dropout2d" or rank == 5 else 1


def _drop_channels(
    namesake: Any, input: Tensor, p: Any, training: bool, inplace: bool, seed: Any, shard: Any
) -> Tensor:
    p = namesake_probability("p", p)
    live = check_flag("training", training) and p > 0.0
    announce(namesake.__name__)
    kind = left_to_pytorch("input", input, seed is not None or shard is not None)
    if kind is not None:
        if live:
            refuse_keywords(f"input is {kind}", TypeError, seed=seed is not None, shard=shard is not None)
        return namesake(input, p, training, inplace)
    first = _first_shared_axis(namesake.__name__, input.ndim)
    if live and input.ndim < first and input.numel() > 0:
        raise OperandError(f"input has shape {tuple(input.shape)}, with no channel axis; use dropout instead")
    axes = tuple(range(first, input.ndim))
    return dropout(input, p, training, inplace, seed=seed, shared_axes=axes, shard=shard)


def dropout1d(
    input: Tensor,
    p: float | Tensor = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: Seed | None = None,
    shard: Shard | None = None,
) -> Tensor:
    """Drop whole channels of `(N, C, L)` or `(C, L)`. See `dropout` for the arguments."""
    return _drop_channels(F.dropout1d, input, p, training, inplace, seed, shard)


def dropout2d(
    input: Tensor,
    p: float | Tensor = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: Seed | None = None,
    shard: Shard | None = None,
) -> Tensor:
    """Drop whole channels of `(N, C, H, W)` or `(N, C, L)`. See `dropout` for the arguments."""
    return _drop_channels(F.dropout2d, input, p, training, inplace, seed, shard)


def dropout3d(
    input: Tensor,
    p: float | Tensor = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: Seed | None = None,
    shard: Shard | None = None,
) -> Tensor:
    """Drop whole channels of `(N, C, D, H, W)` or `(C, D, H, W)`. See `dropout` for the arguments."""
    return _drop_channels(F.dropout3d, input, p, training, inplace, seed, shard)


def drop_path(
    input: Tensor,
    p: float,
    training: bool = True,
    *,
    scale_by_keep: bool = True,
    seed: Seed | None = None,
    shard: Shard | None = None,
) -> Tensor:
    """Drop whole samples, along the first axis: stochastic depth.

    With `scale_by_keep=False` a kept sample is left as it is. See `dropout` for the other arguments.
    """
    p = namesake_probability("p", p)
    scale_by_keep = check_flag("scale_by_keep", scale_by_keep)
    if not (check_flag("training", training) and p > 0.0):
        return dropout(input, 0.0, False, seed=seed, shard=shard)  # only checks, in mc_dropout too
    check_tensor("input", input)
    check_float("input", type_name(input))
    options, seed = draw_for(input, p, seed, tuple(range(1, input.ndim)), shard)
    note_call("drop_path", input, p)
    apply = drop if scale_by_keep else _drop_unscaled
    if is_dtensor(input):
        return on_dtensors().dropout(apply, options, seed, input)
    return apply(options, seed, input)


def _drop_unscaled(options: DropoutOptions, seed: Any, input: Tensor) -> Tensor:
    return apply_bits(options._replace(p=0.0), input, draw_bits(options, input, seed))
