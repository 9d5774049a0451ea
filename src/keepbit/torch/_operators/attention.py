"""Fused attention and its backward. Only their own derivatives, and forward mode, hold the scores."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepbit import _formulas
from keepbit._contract.attention import AttentionOptions
from keepbit.torch._backend import Backend
from keepbit.torch._operators.base import Operator, Run, Tensors
from keepbit.torch._operators.batching import shared_along_batch
from keepbit.torch._operators.masks import Draw, bool_mask
from keepbit.torch._operators.plain import XP, pull_back, without_autocast
from keepbit.torch._tensors import memory_order

_INPUTS = (
    *("Tensor q", "Tensor k", "Tensor v", "Tensor? bias"),
    *("Tensor? where", "Tensor? lengths", "Tensor? seed"),
)


class AttentionCall(NamedTuple):
    attention: AttentionOptions
    seed_number: int
    seed_is_given: bool

    def draw(self) -> Draw:
        return Draw(self.attention.box, self.attention.p, self.seed_number, self.seed_is_given)

    def batched(self, size: int) -> "AttentionCall":
        scores, box = (size, *self.attention.scores), shared_along_batch(self.attention.box)
        return self._replace(attention=self.attention._replace(scores=scores, box=box))


class BackwardCall(NamedTuple):
    forward: AttentionCall
    with_dbias: bool


def _empty_stats(call: AttentionCall, q: Tensor) -> Tensor:
    return q.new_empty((*call.attention.scores[:-1], 2), dtype=XP.compute_type(q))


def _flops(call: AttentionCall, tensors: Tensors, like_scores: int, like_output: int) -> int:
    """Of so many products like `q @ k.mT`, and so many like `weights @ v`."""
    q, _, v = tensors[:3]
    return 2 * math.prod(call.attention.scores) * (like_scores * q.shape[-1] + like_output * v.shape[-1])


class Attention(Operator):
    """The second result, each query's maximum and sum, is for the backward kernel alone."""

    name = "attention"
    operands = _INPUTS
    results = 2
    options_type = AttentionCall
    unbatchable = ("seed",)
    constant_results = (1,)
    remakes_results = True

    def flops(self, options: AttentionCall, tensors: Tensors) -> int:
        return _flops(options, tensors, 1, 1)

    def allocate(self, options: AttentionCall, tensors: Tensors) -> Any:
        q, _, v = tensors[:3]
        shape = (*options.attention.scores[:-1], v.shape[-1])
        out = torch.empty_permuted(shape, memory_order(q), dtype=q.dtype, device=q.device)
        return out, _empty_stats(options, q)

    def run_kernel(self, backend: Backend, options: AttentionCall, tensors: Tensors) -> Any:
        results = self.allocate(options, tensors)
        q, k, v, bias, where, lengths, seed = tensors
        backend.attention(
            q, k, v, where, lengths, bias, options.attention, options.draw().seed(seed), *results
        )
        return results

    def formula(self, options: AttentionCall, tensors: Tensors) -> Any:
        q, k, v, bias, where, lengths, seed = tensors
        keep = bool_mask(options.draw(), q, seed)
        with without_autocast(q):
            out = _formulas.attention(XP, q, k, v, where, lengths, bias, keep, options.attention)
        return out, _empty_stats(options, q)

    def batched(self, options: AttentionCall, size: int) -> AttentionCall:
        return options.batched(size)

    def record(self, run: Run, options: Any, tensors: Tensors, needs: Sequence[bool]) -> tuple[Any, Tensors]:
        results = run(self, options, tensors)
        return results, (*tensors, *results)

    def backward(
        self, options: AttentionCall, saved: Tensors, needs: Sequence[bool], grads: Tensors
    ) -> Tensors:
        *inputs, out, stats = saved
        found = ATTENTION_BACKWARD(BackwardCall(options, needs[3]), (*inputs, out.detach(), stats, grads[0]))
        return *(grad if need else None for grad, need in zip(found, needs, strict=False)), None, None, None


class AttentionBackward(Operator):
    """Gives `(dq, dk, dv, dbias)`, with `dbias` empty unless it is wanted.

    `out` and `stats` only spare the kernel some work: the formula makes them again from the inputs.
    """

    name = "attention_backward"
    operands = (*_INPUTS, "Tensor out", "Tensor stats", "Tensor dy")
    results = 4
    options_type = BackwardCall
    unbatchable = ("seed",)

    def flops(self, options: BackwardCall, tensors: Tensors) -> int:
        return _flops(options.forward, tensors, 3, 2)

    def allocate(self, options: BackwardCall, tensors: Tensors) -> Any:
        q, k, v, bias = tensors[:4]
        dbias = torch.empty_like(bias) if options.with_dbias else _no_gradient(q)
        return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), dbias

    def run_kernel(self, backend: Backend, options: BackwardCall, tensors: Tensors) -> Any:
        results = self.allocate(options, tensors)
        q, k, v, bias, where, lengths, seed, out, stats, dy = tensors
        dq, dk, dv, dbias = results
        call, gradients = options.forward, (dq, dk, dv, dbias if options.with_dbias else None)
        seed = call.draw().seed(seed)
        backend.attention_backward(
            q, k, v, where, lengths, bias, call.attention, seed, out, stats.contiguous(), dy, gradients
        )
        return results

    def formula(self, options: BackwardCall, tensors: Tensors) -> Any:
        q, k, v, bias, where, lengths, seed, _, _, dy = tensors
        keep = bool_mask(options.forward.draw(), q, seed)
        with without_autocast(q):
            dq, dk, dv, dbias = _formulas.attention_backward(
                XP, dy, q, k, v, where, lengths, bias, keep, options.forward.attention
            )
        return dq, dk, dv, dbias if options.with_dbias else _no_gradient(q)

    def batched(self, options: BackwardCall, size: int) -> BackwardCall:
        return BackwardCall(options.forward.batched(size), options.with_dbias)

    def backward(
        self, options: BackwardCall, saved: Tensors, needs: Sequence[bool], grads: Tensors
    ) -> Tensors:
        return pull_back(lambda tensors: self.formula(options, tensors), saved, needs, grads)


def _no_gradient(q: Tensor) -> Tensor:
    # It keeps the leading axes, so that under `vmap` it has a batch axis like the other results.
    return q.new_empty((*q.shape[:-1], 0))


ATTENTION = Attention()
ATTENTION_BACKWARD = AttentionBackward()
