"""Masked softmax in both forms, and its backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepbit import _formulas
from keepbit._contract.softmax import SoftmaxOptions
from keepbit.torch._backend import Backend
from keepbit.torch._operators.base import Operator, Run, Tensors
from keepbit.torch._operators.plain import XP, pull_back


class SoftmaxForm(NamedTuple):
    softmax: SoftmaxOptions
    log: bool

    def batched(self) -> "SoftmaxForm":
        return SoftmaxForm(self.softmax._replace(axis=self.softmax.axis + 1), self.log)

    def unscaled(self) -> "SoftmaxForm":
        """The form whose derivatives are those of `bias`."""
        return SoftmaxForm(self.softmax._replace(scale=1.0), self.log)


class MaskedSoftmax(Operator):
    name = "masked_softmax"
    operands = ("Tensor x", "Tensor? where", "Tensor? lengths", "Tensor? bias")
    options_type = SoftmaxForm

    def allocate(self, options: SoftmaxForm, tensors: Tensors) -> Tensor:
        return torch.empty_like(tensors[0])

    def run_kernel(self, backend: Backend, options: SoftmaxForm, tensors: Tensors) -> Tensor:
        results = self.allocate(options, tensors)
        x, where, lengths, bias = tensors
        backend.softmax(x, results, where, lengths, bias, *options)
        return results

    def formula(self, options: SoftmaxForm, tensors: Tensors) -> Tensor:
        x, where, lengths, bias = tensors
        return _formulas.softmax(XP, x, where, lengths, bias, *options)

    def batched(self, options: SoftmaxForm, size: int) -> SoftmaxForm:
        return options.batched()

    def record(self, run: Run, options: Any, tensors: Tensors, needs: Sequence[bool]) -> tuple[Any, Tensors]:
        y = run(self, options, tensors)
        return y, (y,)

    def backward(
        self, options: SoftmaxForm, saved: Tensors, needs: Sequence[bool], grads: Tensors
    ) -> Tensors:
        dy, y = grads[0], saved[0]
        dx = MASKED_SOFTMAX_BACKWARD(options, (dy, y)) if needs[0] else None
        if not needs[3]:
            return dx, None, None, None
        # The bias may be wider than `y`, and its gradient a long sum, so its terms are not narrowed.
        compute = XP.compute_type(y)
        if dx is not None and dx.dtype == compute and options.softmax.scale == 1.0:
            return dx, None, None, dx
        return dx, None, None, MASKED_SOFTMAX_BACKWARD(options.unscaled(), (dy.to(compute), y.to(compute)))

    def jvp(self, options: SoftmaxForm, tensors: Tensors, results: Tensors, tangents: Tensors) -> Tensors:
        y = results[0]
        wide = y.to(XP.compute_type(y))
        parts = [
            _formulas.softmax_tangent(XP, tangent, wide, *form)
            for tangent, form in ((tangents[0], options), (tangents[3], options.unscaled()))
            if tangent is not None
        ]
        return (sum(parts[1:], parts[0]).to(y.dtype),)


class MaskedSoftmaxBackward(Operator):
    name = "masked_softmax_backward"
    operands = ("Tensor dy", "Tensor y")
    options_type = SoftmaxForm

    def allocate(self, options: SoftmaxForm, tensors: Tensors) -> Tensor:
        return torch.empty_like(tensors[1])

    def run_kernel(self, backend: Backend, options: SoftmaxForm, tensors: Tensors) -> Tensor:
        results = self.allocate(options, tensors)
        dy, y = tensors
        backend.softmax_backward(dy, y, results, *options)
        return results

    def formula(self, options: SoftmaxForm, tensors: Tensors) -> Tensor:
        dy, y = tensors
        return _formulas.softmax_backward(XP, dy, y, *options)

    def batched(self, options: SoftmaxForm, size: int) -> SoftmaxForm:
        return options.batched()

    def backward(
        self, options: SoftmaxForm, saved: Tensors, needs: Sequence[bool], grads: Tensors
    ) -> Tensors:
        return pull_back(lambda tensors: [self.formula(options, tensors)], saved, needs, grads)


MASKED_SOFTMAX = MaskedSoftmax()
MASKED_SOFTMAX_BACKWARD = MaskedSoftmaxBackward()
