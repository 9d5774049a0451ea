"""Masked softmax in both forms, and its backward."""

from collections.abc import Collection
from typing import Any

from keepbit import _formulas
from keepbit._contract import softmax as contract
from keepbit._contract.masks import mask_operands
from keepbit._contract.softmax import SoftmaxOptions
from keepbit.torch._runtime.autograd import Gradient
from keepbit.torch._runtime.launch import Named
from keepbit.torch._runtime.namespace import XP
from keepbit.torch._runtime.operator import Operator
from keepbit.torch._runtime.schema import Schema

_OPTIONS = (
    "SymInt softmax_axis, float softmax_scale, float softmax_temperature, "
    "SymInt? band_low, SymInt? band_high, bool log"
)


class _AlongRows(Operator):
    def batched(self, options: SoftmaxOptions, size: int) -> SoftmaxOptions:
        return options._replace(axis=options.axis + 1)


class MaskedSoftmax(_AlongRows):
    kernel = contract.SOFTMAX
    schemas = (
        Schema(
            f"masked_softmax(Tensor x, Tensor? where, Tensor? lengths, Tensor? bias, {_OPTIONS}, "
            "Tensor? starts=None, SymInt[]? where_shape=None) -> Tensor",
            SoftmaxOptions,
        ),
    )

    def formula(self, options: SoftmaxOptions, **operands: Any) -> Named:
        return {"out": _formulas.softmax(XP, options, **operands)}

    def aligned(self, options: SoftmaxOptions, operands: Named) -> Named:
        return mask_operands(operands, len(operands["x"].shape), options.axis)

    def saves(self, options: SoftmaxOptions, needs: Collection[str]) -> tuple[Any, tuple[str, ...]]:
        return options, ("out",)

    def gradient(self, options: SoftmaxOptions, needs: Collection[str]) -> Gradient | None:
        return (
            None
            if "bias" in needs
            else Gradient(MASKED_SOFTMAX_BACKWARD, options, ("dy",), {"x": "out"}, {"out": "y"})
        )

    def backward(self, options: SoftmaxOptions, needs: Collection[str], saved: Named, grads: Named) -> Named:
        found = super().backward(options, ["x"], saved, grads) if "x" in needs else {}
        if "bias" not in needs:
            return found
        # The bias may be wider than `y`, and its gradient a long sum, so its terms are not narrowed.
        dy, y = grads["out"], saved["out"]
        compute = XP.compute_type(y)
        if found and y.dtype == compute and options.scale == 1.0:
            return found | {"bias": found["x"]}
        (dbias,) = MASKED_SOFTMAX_BACKWARD(options._replace(scale=1.0), dy=dy.to(compute), y=y.to(compute))
        return found | {"bias": dbias}

    def jvp(self, options: SoftmaxOptions, operands: Named, results: Named, tangents: Named) -> Named:
        y = results["out"]
        wide = y.to(XP.compute_type(y))
        parts = [
            _formulas.softmax_tangent(XP, own, tangents[name], wide)
            for name, own in (("x", options), ("bias", options._replace(scale=1.0)))
            if name in tangents
        ]
        return {"out": sum(parts[1:], parts[0]).to(y.dtype)}


class MaskedSoftmaxBackward(_AlongRows):
    kernel = contract.SOFTMAX_BACKWARD
    schemas = (Schema(f"masked_softmax_backward(Tensor dy, Tensor y, {_OPTIONS}) -> Tensor", SoftmaxOptions),)

    def formula(self, options: SoftmaxOptions, **operands: Any) -> Named:
        return {"out": _formulas.softmax_backward(XP, options, **operands)}


MASKED_SOFTMAX = MaskedSoftmax()
MASKED_SOFTMAX_BACKWARD = MaskedSoftmaxBackward()
