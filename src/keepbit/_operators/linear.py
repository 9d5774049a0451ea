"""Dropout and then a linear layer, without keeping the dropped copy.

It is one operator, and not two calls, so that a compiler cannot choose to keep that copy either. Only PyTorch
has it, and its formulas are there, since they are autocast's products. A back end need not have its kernels.
"""

import math
from typing import NamedTuple

from keepbit._contract.arrays import ArrayInfo, check_addend, check_float
from keepbit._contract.dropout import DropoutOptions, describe_bits
from keepbit._contract.kernel import Result, Results
from keepbit._formulas.namespace import Named
from keepbit._operators.definition import Definition, Gradient, Needs, Saves


class LinearOptions(NamedTuple):
    dropout: DropoutOptions
    weight_type: str  # in which dropout rounds
    product_type: str  # the weight's, or autocast's

    @property
    def p(self) -> float:
        return self.dropout.p


def check_linear(x: ArrayInfo, weight: ArrayInfo, bias: ArrayInfo | None) -> None:
    check_float("input", x.dtype)
    check_float("weight", weight.dtype)
    if len(weight.shape) != 2 or len(x.shape) == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"input has shape {tuple(x.shape)} and weight has {tuple(weight.shape)}; they must be "
            "(..., in_features) and (out_features, in_features)"
        )
    if bias is not None:
        check_addend("bias", bias, f"one output row of weight {tuple(weight.shape)}", weight.shape[:1])


class DropoutLinear(Definition):
    name, options_type = "dropout_linear", LinearOptions
    operands, results, constant_results = ("x", "weight", "bias", "seed"), ("y", "bits"), ("bits",)
    is_batched, unbatchable, has_products = True, ("weight", "bias", "seed"), True

    def describe(self, options: LinearOptions, x: ArrayInfo, weight: ArrayInfo, **_: ArrayInfo) -> Results:
        y = Result((*x.shape[:-1], weight.shape[0]), options.product_type)
        return {"y": y, "bits": describe_bits(options.dropout)} if options.dropout.with_bits else {"y": y}

    def flops(self, options: LinearOptions, operands: Named) -> int:
        return 2 * math.prod(operands["x"].shape) * operands["weight"].shape[0]

    def saves(self, options: LinearOptions, needs: Needs) -> Saves:
        factors = tuple(name for name, other in (("x", "weight"), ("weight", "x")) if other in needs)
        if not factors or options.p == 0.0:
            return options, factors
        return options._replace(dropout=options.dropout._replace(with_bits=True)), (*factors, "bits")

    def gradient(self, options: LinearOptions, needs: Needs) -> Gradient | None:
        if "bias" in needs:
            return None
        return Gradient(DROPOUT_LINEAR_BACKWARD, options, ("dy",), {"x": "dx", "weight": "dweight"})

    def batched(self, options: LinearOptions, size: int) -> LinearOptions:
        return options._replace(dropout=options.dropout._replace(box=options.dropout.box.batched()))


class DropoutLinearBackward(Definition):
    name, options_type, has_products = "dropout_linear_backward", LinearOptions, True
    operands, results = ("dy", "x", "weight", "bits"), ("dx", "dweight")

    def describe(self, options: LinearOptions, dy: ArrayInfo, **factors: ArrayInfo) -> Results:
        """Each is wanted if the factor that it takes is given."""
        results = {}
        if "weight" in factors:
            results["dx"] = Result((*dy.shape[:-1], factors["weight"].shape[1]), options.weight_type)
        if "x" in factors:
            results["dweight"] = Result((dy.shape[-1], factors["x"].shape[-1]), options.product_type)
        return results

    def flops(self, options: LinearOptions, operands: Named) -> int:
        factors = (operands[name] for name in ("x", "weight") if name in operands)
        return sum(2 * math.prod(operands["dy"].shape) * factor.shape[-1] for factor in factors)


DROPOUT_LINEAR, DROPOUT_LINEAR_BACKWARD = DropoutLinear(), DropoutLinearBackward()
