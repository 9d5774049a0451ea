"""Dropout and then a linear layer, without keeping the dropped copy.

It is one operator, and not two calls, so that a compiler cannot choose to keep that copy either. Where the
back end has no kernel for the layer, dropout's kernels and PyTorch's products serve.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keepbit import _formulas
from keepbit._contract import dropout, linear
from keepbit._contract.dropout import MaskOptions
from keepbit._contract.linear import LinearOptions
from keepbit._strides.results import dense_like
from keepbit.torch._arguments.tensors import DTYPES
from keepbit.torch._operators.masks import BOX, apply_bits, batched_draw, bool_mask, packed
from keepbit.torch._private.dispatch import is_transformed
from keepbit.torch._runtime import launch
from keepbit.torch._runtime.autograd import Gradient
from keepbit.torch._runtime.launch import Launcher, Layouts, Named, Results
from keepbit.torch._runtime.namespace import XP
from keepbit.torch._runtime.operator import Operator
from keepbit.torch._runtime.plain import without_autocast
from keepbit.torch._runtime.schema import Schema

_TYPES = "ScalarType weight_type, ScalarType product_type"


def _product(options: LinearOptions, dropped: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = DTYPES[options.product_type]
    with without_autocast(dropped):
        return F.linear(dropped.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _gradients(options: LinearOptions, operands: Named, mask: Callable[[Tensor, bool], Tensor]) -> Named:
    """`mask` takes values of the weight's type, and whether it may overwrite them."""
    dy, x, weight, dtype = (
        operands["dy"],
        operands.get("x"),
        operands.get("weight"),
        DTYPES[options.weight_type],
    )
    found = {}
    with without_autocast(dy):
        if weight is not None:
            found["dx"] = mask((dy @ weight.to(dy.dtype)).to(dtype), True)
        if x is not None:
            found["dweight"] = _as_rows(dy).mT @ _as_rows(mask(x.to(dtype), x.dtype != dtype).to(dy.dtype))
    return found


def _on_cast(launcher: Launcher, place: int, dtype: torch.dtype, *given: Any) -> Results:
    return launcher(*given[:place], given[place].to(dtype), *given[place + 1 :])


def _drop_and_multiply(
    options: LinearOptions, drop: Launcher, x: Tensor, weight: Tensor, bias: Any, seed: Any
) -> Results:
    x = x.to(DTYPES[options.weight_type])
    dropped, bits = drop(x, seed) if options.p > 0.0 else (x, None)
    # `F.linear` may give a view, and autograd forbids later writes to one made in here.
    return _product(options, dropped, weight, bias).contiguous().detach(), bits


class _Linear(Operator):
    """The kernels take `x` in the weight's type."""

    has_products = True

    def prepare(self, options: LinearOptions, device: torch.device, layouts: Layouts) -> Launcher:
        x = layouts["x"]
        casts = x is not None and x.dtype != options.weight_type
        cast = {**layouts, "x": dense_like(x, options.weight_type) if x and casts else x}
        try:
            launcher = super().prepare(options, device, cast)
        except NotImplementedError:
            return self.compose(options, device, cast["x"], casts)
        return (
            partial(_on_cast, launcher, self.operands.index("x"), DTYPES[options.weight_type])
            if casts
            else launcher
        )

    def compose(self, options: LinearOptions, device: torch.device, x: Any, casts: bool) -> Launcher:
        """The launcher where there is no kernel. `x` is the layout of the input, once it is cast."""
        raise NotImplementedError

    def batched(self, options: LinearOptions, size: int) -> LinearOptions:
        return options._replace(dropout=batched_draw(options.dropout))


class DropoutLinear(_Linear):
    kernel = linear.DROPOUT_LINEAR
    schemas = (
        Schema(
            f"dropout_linear(Tensor input, Tensor weight, Tensor? bias, Tensor? seed, {BOX}, float draw_p, "
            f"SymInt draw_seed_number, bool draw_seed_is_given, {_TYPES}, bool with_bits) "
            "-> (Tensor, Tensor)",
            LinearOptions,
        ),
    )
    unbatchable = ("weight", "bias", "seed")
    unbatched_results = constant_results = ("bits",)

    def compose(self, options: LinearOptions, device: torch.device, x: Any, casts: bool) -> Launcher:
        drop = launch.prepare(dropout.DROPOUT, options.dropout, device, {"x": x}, in_place=casts)
        return partial(_drop_and_multiply, options, drop)

    def node_results(self, options: LinearOptions) -> tuple[str, ...]:
        return ("y", "bits") if options.dropout.with_bits else ("y",)

    def formula(self, options: LinearOptions, **operands: Any) -> Named:
        x = operands["x"]
        keep = bool_mask(options.dropout, x, operands.get("seed"))
        dropped = _formulas.apply_mask(XP, x.to(DTYPES[options.weight_type]), keep, options.p)
        y = _product(options, dropped, operands["weight"], operands.get("bias"))
        return {"y": y, "bits": packed(options.dropout, keep, x)} if options.dropout.with_bits else {"y": y}

    def flops(self, options: LinearOptions, operands: Named) -> int:
        return 2 * operands["x"].numel() * operands["weight"].shape[0]

    def saves(self, options: LinearOptions, needs: Collection[str]) -> tuple[Any, tuple[str, ...]]:
        factors = tuple(name for name, other in (("x", "weight"), ("weight", "x")) if other in needs)
        if not factors or options.p == 0.0:
            return options, factors
        return options._replace(dropout=options.dropout._replace(with_bits=True)), (*factors, "bits")

    def gradient(self, options: LinearOptions, needs: Collection[str]) -> Gradient | None:
        return (
            None
            if "bias" in needs
            else Gradient(DROPOUT_LINEAR_BACKWARD, options, ("dy",), {"x": "dx", "weight": "dweight"})
        )

    def backward(self, options: LinearOptions, needs: Collection[str], saved: Named, grads: Named) -> Named:
        dy, found = grads["y"], {}
        if saved and (torch.is_grad_enabled() or is_transformed()):  # the products differentiate and batch
            found = DROPOUT_LINEAR_BACKWARD.formula(options, dy=dy, **saved)
        elif saved:
            found["dx"], found["dweight"] = DROPOUT_LINEAR_BACKWARD(options, dy=dy, **saved)
        dbias = _as_rows(dy).sum(0) if "bias" in needs else None
        return {"x": found.get("dx"), "weight": found.get("dweight"), "bias": dbias}


class DropoutLinearBackward(_Linear):
    kernel = linear.DROPOUT_LINEAR_BACKWARD
    schemas = (
        Schema(
            f"dropout_linear_backward(Tensor dy, Tensor? x, Tensor? weight, Tensor? bits, {BOX}, float p, "
            f"{_TYPES}) -> (Tensor, Tensor)",
            LinearOptions,
        ),
    )
    unbatchable = ("dy", "x", "weight", "bits")

    def compose(self, options: LinearOptions, device: torch.device, x: Any, casts: bool) -> Launcher:
        return partial(self._multiply_and_mask, options)

    @torch.no_grad()
    def _multiply_and_mask(self, options: LinearOptions, *operands: Any) -> Results:
        named = dict(zip(self.operands, operands, strict=True))
        given = MaskOptions(options.dropout.box.shape, options.p)

        def mask(values: Tensor, is_own: bool) -> Tensor:
            if named["bits"] is None:
                return values
            if is_own:
                return launch.overwrite(dropout.APPLY_MASK, given, x=values, bits=named["bits"])[0]
            return apply_bits(options.dropout, values, named["bits"])

        found = map(_gradients(options, named, mask).get, self.kernel.results)
        return tuple(None if gradient is None else gradient.contiguous() for gradient in found)

    def formula(self, options: LinearOptions, **operands: Any) -> Named:
        bits = operands.get("bits")
        return _gradients(
            options, operands, lambda x, _: x if bits is None else apply_bits(options.dropout, x, bits)
        )

    def flops(self, options: LinearOptions, operands: Named) -> int:
        factors = (operands[name] for name in ("x", "weight") if name in operands)
        return sum(2 * operands["dy"].numel() * factor.shape[-1] for factor in factors)


DROPOUT_LINEAR = DropoutLinear()
DROPOUT_LINEAR_BACKWARD = DropoutLinearBackward()
