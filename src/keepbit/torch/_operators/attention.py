"""Fused attention and its backward. Only their own derivatives, and forward mode, hold the scores."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from keepbit import _formulas
from keepbit._contract import attention as contract
from keepbit._contract.attention import AttentionOptions
from keepbit.torch._arguments.seeds import resolve_seed
from keepbit.torch._operators.masks import BOX, bool_mask
from keepbit.torch._private.autograd import may_run_again
from keepbit.torch._private.dispatch import is_bare_call
from keepbit.torch._runtime.autograd import Gradient
from keepbit.torch._runtime.batching import shared_along_batch
from keepbit.torch._runtime.launch import Named
from keepbit.torch._runtime.namespace import XP
from keepbit.torch._runtime.operator import Operator
from keepbit.torch._runtime.plain import without_autocast
from keepbit.torch._runtime.schema import Schema

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? where, Tensor? lengths, Tensor? seed"
_OPTIONS = (
    "SymInt[] attention_scores, float attention_scale, SymInt? band_low, SymInt? band_high, "
    f"SymInt attention_query_start, float attention_p, {BOX}"
)
_OPTIONAL = "Tensor? starts=None, Tensor? sinks=None, float? softcap=None, SymInt[]? where_shape=None"
_FORWARD = f"{_INPUTS}, {_OPTIONS}, SymInt seed_number, bool seed_is_given, {_OPTIONAL}"
_BACKWARD = (
    f"{_INPUTS}, Tensor out, Tensor stats, Tensor dy, {_OPTIONS}, SymInt forward_seed_number, "
    f"bool forward_seed_is_given, bool with_dbias, {_OPTIONAL}, Tensor? dlse=None"
)
_GRADIENTS = "Tensor, Tensor, Tensor, Tensor"


class _OverScores(Operator):
    has_products = True
    products: tuple[int, int]  # how many are like `q @ k.mT`, and how many like `weights @ v`

    def batched(self, options: AttentionOptions, size: int) -> AttentionOptions:
        return options._replace(scores=(size, *options.scores), box=shared_along_batch(options.box))

    def flops(self, options: AttentionOptions, operands: Named) -> int:
        like_scores, like_output = self.products
        widths = like_scores * operands["q"].shape[-1] + like_output * operands["v"].shape[-1]
        return 2 * math.prod(options.scores) * widths


class Attention(_OverScores):
    kernel = contract.ATTENTION
    schemas = (
        Schema(f"attention({_FORWARD}) -> (Tensor, Tensor)", AttentionOptions),
        Schema(
            f"attention_with_lse({_FORWARD}) -> (Tensor, Tensor, Tensor)", AttentionOptions, with_lse=True
        ),
    )
    constant_results = ("stats",)
    remakes_results = saves_seed = True
    products = (1, 1)

    def schema_for(self, options: AttentionOptions) -> Schema:
        return self.schemas[1 if options.with_lse else 0]

    def aligned(self, options: AttentionOptions, operands: Named) -> Named:
        rank = len(options.scores)
        operands = contract.attention_operands(operands, rank)
        if "bias" in operands and (missing := rank - len(operands["bias"].shape)):
            operands["bias"] = operands["bias"].reshape((*(1,) * missing, *operands["bias"].shape))
        return operands

    def seed(self, seed: Any, like: Tensor, p: float, shard: Any) -> Tensor | int | None:
        resolved = resolve_seed(seed, like, p, shard)
        if isinstance(resolved, Tensor):  # Backward needs it, and the caller may step their own before then.
            return resolved if seed is None else resolved.clone()
        if seed is None and resolved is not None and is_bare_call() and may_run_again():
            # A checkpoint's two passes must save alike, even if a dispatch mode in one hides the number.
            return torch.full((), resolved, device=like.device)
        return resolved

    def formula(self, options: AttentionOptions, **operands: Any) -> Named:
        q = operands["q"]
        keep = bool_mask(options.dropout, q, operands.pop("seed", None))
        with without_autocast(q):
            results = _formulas.attention(XP, options, keep, **operands)
        return results | {"stats": q.new_empty((*options.scores[:-1], 2), dtype=XP.compute_type(q))}

    def saves(self, options: AttentionOptions, needs: Collection[str]) -> tuple[Any, tuple[str, ...]]:
        return options, (*self.operands, "out", "stats")

    def gradient(self, options: AttentionOptions, needs: Collection[str]) -> Gradient:
        incoming = ("dy", "dstats", "dlse") if options.with_lse else ("dy",)
        options = options._replace(with_lse=False, with_dbias="bias" in needs, with_dsinks="sinks" in needs)
        found = {name: f"d{name}" for name in ("q", "k", "v", "bias", "sinks")}
        return Gradient(ATTENTION_BACKWARD, options, incoming, found)

    def backward(
        self, options: AttentionOptions, needs: Collection[str], saved: Named, grads: Named
    ) -> Named:
        if "out" not in grads:
            grads = grads | {"out": saved["out"].new_zeros(()).expand_as(saved["out"])}
        return super().backward(options, needs, {name: saved[name] for name in saved if name != "lse"}, grads)


class AttentionBackward(_OverScores):
    """`out` and `stats` only spare the kernel some work: the formula makes them again from the inputs."""

    kernel = contract.ATTENTION_BACKWARD
    schemas = (
        Schema(f"attention_backward({_BACKWARD}) -> ({_GRADIENTS})", AttentionOptions),
        Schema(
            f"attention_backward_with_dsinks({_BACKWARD}) -> ({_GRADIENTS}, Tensor)",
            AttentionOptions,
            with_dsinks=True,
        ),
    )
    products = (3, 2)

    def schema_for(self, options: AttentionOptions) -> Schema:
        return self.schemas[1 if options.with_dsinks else 0]

    def formula(self, options: AttentionOptions, **operands: Any) -> Named:
        del operands["out"], operands["stats"]
        keep = bool_mask(options.dropout, operands["q"], operands.pop("seed", None))
        with without_autocast(operands["q"]):
            return _formulas.attention_backward(XP, options, keep, **operands)


ATTENTION = Attention()
ATTENTION_BACKWARD = AttentionBackward()
