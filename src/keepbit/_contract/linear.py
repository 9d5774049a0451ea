"""Dropout before a linear layer: its checks, and the kernels that a back end may have for it."""

from typing import NamedTuple

from keepbit._contract.arrays import ArrayInfo, check_addend, check_float
from keepbit._contract.dropout import DropoutOptions, describe_bits
from keepbit._contract.kernel import Kernel, Result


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


def _describe(options: LinearOptions, x: ArrayInfo, weight: ArrayInfo, **_: ArrayInfo) -> dict[str, Result]:
    y = Result((*x.shape[:-1], weight.shape[0]), options.product_type)
    return {"y": y, "bits": describe_bits(options.dropout)} if options.dropout.with_bits else {"y": y}


def _describe_gradients(
    options: LinearOptions,
    dy: ArrayInfo,
    x: ArrayInfo | None = None,
    weight: ArrayInfo | None = None,
    **_: ArrayInfo,
) -> dict[str, Result]:
    """Each is wanted if the operand that it takes is given."""
    results = {}
    if weight is not None:
        results["dx"] = Result((*dy.shape[:-1], weight.shape[1]), options.weight_type)
    if x is not None:
        results["dweight"] = Result((dy.shape[-1], x.shape[-1]), options.product_type)
    return results


DROPOUT_LINEAR = Kernel("linear", "dropout_linear", ("x", "weight", "bias", "seed"), ("y", "bits"), _describe)
DROPOUT_LINEAR_BACKWARD = Kernel(
    "linear", "dropout_linear_backward", ("dy", "x", "weight", "bits"), ("dx", "dweight"), _describe_gradients
)
