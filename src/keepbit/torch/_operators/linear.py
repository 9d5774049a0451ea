"""Dropout and then a linear layer, without keeping the dropped copy.

It is one operator, and not two calls, so that a compiler cannot choose to keep that copy either.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from keepbit import _formulas
from keepbit.torch._backend import Backend
from keepbit.torch._operators.base import Operator, Run, Tensors
from keepbit.torch._operators.masks import APPLY_MASK, Draw, Scaling, bool_mask, empty_bits, packed
from keepbit.torch._operators.plain import XP, without_autocast


class LinearCall(NamedTuple):
    draw: Draw
    weight_type: torch.dtype  # in which dropout rounds
    product_type: torch.dtype  # the weight's, or autocast's
    with_bits: bool = False


def _product(call: LinearCall, dropped: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = call.product_type
    with without_autocast(dropped):
        return F.linear(dropped.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _mask_shape(call: LinearCall) -> tuple[int, ...]:
    return call.draw.box.shape if call.with_bits else (0,)


class DropoutLinear(Operator):
    """The second result is the bits, which are empty unless `with_bits` is set."""

    name = "dropout_linear"
    operands = ("Tensor input", "Tensor weight", "Tensor? bias", "Tensor? seed")
    results = 2
    options_type = LinearCall
    unbatchable = ("weight", "bias", "seed")
    unbatched_results = constant_results = (1,)

    def flops(self, options: LinearCall, tensors: Tensors) -> int:
        x, weight = tensors[:2]
        return 2 * x.numel() * weight.shape[0]

    def allocate(self, options: LinearCall, tensors: Tensors) -> Any:
        x, weight = tensors[:2]
        y = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=options.product_type)
        return y, empty_bits(x, _mask_shape(options))

    def run_kernel(self, backend: Backend, options: LinearCall, tensors: Tensors) -> Any:
        x, weight, bias, seed = tensors
        draw, bits = options.draw, empty_bits(x, _mask_shape(options))
        dropped = cast = x.to(options.weight_type)
        if draw.p > 0.0:
            dropped = torch.empty_like(x) if cast is x else cast
            backend.dropout(
                cast, dropped, bits if options.with_bits else None, draw.box, draw.p, draw.seed(seed)
            )
        # `F.linear` may give a view, and autograd forbids later writes to one made in here.
        return _product(options, dropped, weight, bias).contiguous().detach(), bits

    def formula(self, options: LinearCall, tensors: Tensors) -> Any:
        x, weight, bias, seed = tensors
        keep = bool_mask(options.draw, x, seed)
        y = _product(
            options, _formulas.apply_mask(XP, x.to(options.weight_type), keep, options.draw.p), weight, bias
        )
        return y, packed(keep if options.with_bits else None, x, _mask_shape(options))

    def batched(self, options: LinearCall, size: int) -> LinearCall:
        return options._replace(draw=options.draw.batched())

    def record(
        self, run: Run, options: LinearCall, tensors: Tensors, needs: Sequence[bool]
    ) -> tuple[Any, Tensors]:
        x, weight = tensors[:2]
        with_bits = options.with_bits or (options.draw.p > 0.0 and (needs[0] or needs[1]))
        y, bits = run(self, options._replace(with_bits=with_bits), tensors)
        saved = (x if needs[1] else None, weight if needs[0] else None, bits if with_bits else None)
        return (y, bits if with_bits == options.with_bits else bits.new_empty(0)), saved

    def backward(self, options: LinearCall, saved: Tensors, needs: Sequence[bool], grads: Tensors) -> Tensors:
        (x, weight, bits), dy = saved, grads[0]

        def masked(values: Tensor) -> Tensor:
            values = values.to(options.weight_type)
            scaling = Scaling(options.draw.box.shape, options.draw.p)
            return values if bits is None else APPLY_MASK(scaling, (values, bits))

        rows = as_rows(dy)
        dx = dweight = None
        with without_autocast(dy):
            if needs[0]:
                dx = masked(dy @ weight.to(dy.dtype))
            if needs[1]:
                dweight = rows.mT @ as_rows(masked(x).to(dy.dtype))
        return dx, dweight, rows.sum(0) if needs[2] else None, None


DROPOUT_LINEAR = DropoutLinear()
