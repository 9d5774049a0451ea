"""Dropout before a linear layer. Where there is no kernel, dropout's kernels and PyTorch's products serve."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keepbit._contract.arrays import Axes
from keepbit._contract.dropout import MaskOptions
from keepbit._contract.masks import Infos
from keepbit._contract.scalars import check_live_probability
from keepbit._contract.shard import Shard
from keepbit._formulas.namespace import Named
from keepbit._operators import dropout, linear
from keepbit._operators.definition import Needs
from keepbit._operators.linear import LinearOptions, check_linear
from keepbit._strides.results import dense_like
from keepbit.torch._arguments.seeds import Seed, resolve_seed
from keepbit.torch._arguments.tensors import (
    DTYPES,
    autocast_target,
    check_beside,
    check_tensor,
    infos,
    is_dtensor,
    product_type,
    without_autocast,
)
from keepbit.torch._functions.distributed import on_dtensors
from keepbit.torch._functions.dropout import mask_options
from keepbit.torch._functions.observers import adjusted, count_modes
from keepbit.torch._private.dispatch import is_transformed
from keepbit.torch._runtime import launch
from keepbit.torch._runtime.launch import Launcher, Layouts, Results
from keepbit.torch._runtime.masks import apply_bits, bool_mask, pack_bits
from keepbit.torch._runtime.namespace import XP
from keepbit.torch._runtime.operator import Operator
from keepbit.torch._runtime.schema import BOX


def _product(options: LinearOptions, dropped: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = DTYPES[options.product_type]
    with without_autocast(dropped):
        return F.linear(dropped.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _gradients(options: LinearOptions, operands: Named, mask: Callable[[Tensor, bool], Tensor]) -> Named:
    """`mask` takes values of the weight's type, and whether it may overwrite them."""
    dy, x, weight = operands["dy"], operands.get("x"), operands.get("weight")
    dtype, found = DTYPES[options.weight_type], {}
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

    def prepare(self, options: LinearOptions, device: torch.device, layouts: Layouts) -> Launcher:
        x = layouts["x"]
        casts = x is not None and x.dtype != options.weight_type
        cast = {**layouts, "x": dense_like(x, options.weight_type) if x and casts else x}
        try:
            launcher = super().prepare(options, device, cast)
        except NotImplementedError:
            return self.compose(options, device, cast["x"], casts)
        place, dtype = self.operands.index("x"), DTYPES[options.weight_type]
        return partial(_on_cast, launcher, place, dtype) if casts else launcher

    def compose(self, options: LinearOptions, device: torch.device, x: Any, casts: bool) -> Launcher:
        """The launcher where there is no kernel. `x` is the layout of the input, once it is cast."""
        raise NotImplementedError


class _Forward(_Linear):
    def compose(self, options: LinearOptions, device: torch.device, x: Any, casts: bool) -> Launcher:
        drop = launch.prepare(dropout.DROPOUT, options.dropout, device, {"x": x}, in_place=casts)
        return partial(_drop_and_multiply, options, drop)

    def node_results(self, options: LinearOptions) -> tuple[str, ...]:
        return ("y", "bits") if options.dropout.with_bits else ("y",)

    def formula(self, options: LinearOptions, **operands: Any) -> Named:
        x = operands["x"]
        keep = bool_mask(options.dropout, x, operands.get("seed"))
        dropped = dropout.apply_mask(XP, x.to(DTYPES[options.weight_type]), keep, options.p)
        y = _product(options, dropped, operands["weight"], operands.get("bias"))
        if not options.dropout.with_bits:
            return {"y": y}
        return {"y": y, "bits": pack_bits(options.dropout, keep, x)}

    def backward(self, options: LinearOptions, needs: Needs, saved: Named, grads: Named) -> Named:
        dy, found = grads["y"], {}
        if saved and (torch.is_grad_enabled() or is_transformed()):  # the products differentiate and batch
            found = DROPOUT_LINEAR_BACKWARD.formula(options, dy=dy, **saved)
        elif saved:
            found["dx"], found["dweight"] = DROPOUT_LINEAR_BACKWARD(options, dy=dy, **saved)
        dbias = _as_rows(dy).sum(0) if "bias" in needs else None
        return {"x": found.get("dx"), "weight": found.get("dweight"), "bias": dbias}


class _Backward(_Linear):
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

        found = map(_gradients(options, named, mask).get, self.results)
        return tuple(None if gradient is None else gradient.contiguous() for gradient in found)

    def formula(self, options: LinearOptions, **operands: Any) -> Named:
        bits = operands.get("bits")
        return _gradients(
            options, operands, lambda x, _: x if bits is None else apply_bits(options.dropout, x, bits)
        )


_TYPES = "ScalarType weight_type, ScalarType product_type"
DROPOUT_LINEAR = _Forward(
    linear.DROPOUT_LINEAR,
    f"dropout_linear(Tensor input, Tensor weight, Tensor? bias, Tensor? seed, {BOX}, float draw_p, "
    f"SymInt draw_seed_number, bool draw_seed_is_given, {_TYPES}, bool with_bits) -> (Tensor, Tensor)",
)
DROPOUT_LINEAR_BACKWARD = _Backward(
    linear.DROPOUT_LINEAR_BACKWARD,
    f"dropout_linear_backward(Tensor dy, Tensor? x, Tensor? weight, Tensor? bits, {BOX}, float p, "
    f"{_TYPES}) -> (Tensor, Tensor)",
)


def _check_linear(
    operands: Infos, autocast: str | None, p: Any, training: Any, *settings: Any
) -> LinearOptions:
    x, weight, bias = operands["x"], operands["weight"], operands.get("bias")
    check_linear(x, weight, bias)
    product = product_type(weight.dtype, autocast)
    if bias is not None and product_type(bias.dtype, autocast) != product:
        raise TypeError(f"bias has type {bias.dtype}; it must be {weight.dtype}, like weight")
    return LinearOptions(
        mask_options(x, check_live_probability("p", p, training), *settings), weight.dtype, product
    )


def dropout_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    p: float,
    training: bool = True,
    seed: Seed | None = None,
    shared_axes: Axes = (),
    shard: Shard | None = None,
) -> Tensor:
    """`F.linear(dropout(input.to(weight.dtype)), weight, bias)`, without keeping the dropped copy.

    Backward keeps `input` as it came, the weight and one bit an element. `weight` is
    `(out_features, in_features)`. The keywords work as in `dropout`, and apply to `input`.
    """
    if count_modes():
        p, training, seed = adjusted("dropout_linear", input, p, training, seed)
    settings = autocast_target(weight), p, training, shared_axes, shard, seed is not None
    if (
        training is True
        and type(p) is float
        and p > 0.0
        and (results := DROPOUT_LINEAR.run_if_plain(_check_linear, (input, weight, bias), settings, seed))
    ):
        return results[0]
    check_tensor("input", input)
    check_tensor("weight", weight)
    check_beside("input", input, weight=weight, bias=bias)
    options = _check_linear(infos(x=input, weight=weight, bias=bias), *settings)
    seed = resolve_seed(seed, input, options.p, shard)
    if is_dtensor(input):
        return on_dtensors().dropout_linear(options, input, weight, bias, seed)
    if options.p == 0.0 and input.dtype == weight.dtype:
        return F.linear(input, weight, bias)
    return DROPOUT_LINEAR(options, x=input, weight=weight, bias=bias, seed=seed)[0]
