"""Fused attention and its backward. Only their own derivatives, and forward mode, hold the scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepbit import _formulas
from keepbit._contract.arrays import Shape
from keepbit._contract.attention import AttentionOptions
from keepbit.torch._backend import Backend
from keepbit.torch._operators.base import Operator, Run, Tensors
from keepbit.torch._operators.batching import shared_along_batch
from keepbit.torch._operators.masks import Draw, bool_mask
from keepbit.torch._operators.plain import XP, pull_back, without_autocast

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


def _empty_in_order_of(q: Tensor, shape: Shape) -> Tensor:
    """A dense tensor whose axes lie in memory as `q`'s do. Those that have no place there stay put."""
    strides = q.stride()
    placed = [axis for axis in range(q.ndim) if q.shape[axis] != 1 and strides[axis] != 0]
    by_stride = iter(sorted(placed, key=lambda axis: -strides[axis]))
    order = [next(by_stride) if axis in placed else axis for axis in range(q.ndim)]
    return torch.empty_permuted(shape, order, dtype=q.dtype, device=q.device)


def _plain_attention(call: AttentionCall, inputs: Tensors) -> Tensor:
    q, k, v, bias, where, lengths, seed = inputs
    keep = bool_mask(call.draw(), q, seed)
    with without_autocast(q):
        return _formulas.attention(XP, q, k, v, where, lengths, bias, keep, call.attention)


def _empty_stats(call: AttentionCall, q: Tensor) -> Tensor:
    return q.new_empty((*call.attention.scores[:-1], 2), dtype=XP.compute_type(q))


class Attention(Operator):
    """The second result, each query's maximum and sum, is for the backward kernel alone."""

    name = "attention"
    operands = _INPUTS
    results = 2
    options_type = AttentionCall
    unbatchable = ("seed",)
    constant_results = (1,)

    def allocate(self, options: AttentionCall, tensors: Tensors) -> Any:
        q, _, v = tensors[:3]
        return _empty_in_order_of(q, (*options.attention.scores[:-1], v.shape[-1])), _empty_stats(options, q)

    def run_kernel(self, backend: Backend, options: AttentionCall, tensors: Tensors) -> Any:
        results = self.allocate(options, tensors)
        q, k, v, bias, where, lengths, seed = tensors
        backend.attention(
            q, k, v, where, lengths, bias, options.attention, options.draw().seed(seed), *results
        )
        return results

    def formula(self, options: AttentionCall, tensors: Tensors) -> Any:
        return _plain_attention(options, tensors), _empty_stats(options, tensors[0])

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
        *inputs, _, _, dy = tensors
        needs = (True, True, True, options.with_dbias)
        dq, dk, dv, dbias, *_ = pull_back(
            lambda x: [_plain_attention(options.forward, x)], inputs, needs, [dy]
        )
        return dq, dk, dv, _no_gradient(inputs[0]) if dbias is None else dbias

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
