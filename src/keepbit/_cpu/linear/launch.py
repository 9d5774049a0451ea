"""The narrow linear layer's routines. They decline any other layer."""

import math

from keepbit._contract.arrays import Shape
from keepbit._cpu.dropout.launch import drop_rule
from keepbit._cpu.linear.plan import LinearCall, is_narrow, plan_backward, plan_forward
from keepbit._cpu.program import Launch, Routine, make_program
from keepbit._operators.linear import LinearOptions
from keepbit._strides.axes import Strided, is_contiguous

FORWARD = Routine("linear.kernel", "linear", plan_forward, LinearCall, ("float32",))
BACKWARD = Routine("linear.kernel", "linear_backward", plan_backward, LinearCall, ("float32",))
ROUTINES = (FORWARD, BACKWARD)


def _sizes(options: LinearOptions, x: Shape, rank: int, arrays: dict[str, Strided]) -> tuple[int, int, int]:
    """Rows, columns and rank."""
    sizes, box = (math.prod(x[:-1]), x[-1], rank), options.dropout.box
    if not (
        is_narrow(*sizes)
        and options.p > 0.0
        and box.shape == box.whole == x
        and "bias" not in arrays
        and all(is_contiguous(array) and array.dtype in ("float32", "uint8") for array in arrays.values())
    ):
        raise NotImplementedError("only a narrow float32 layer with no bias has a kernel")
    return sizes


def dropout_linear(options: LinearOptions, threads: int, **arrays: Strided) -> Launch:
    sizes = _sizes(options, arrays["x"].shape, arrays["y"].shape[-1], arrays)
    return Launch(make_program(FORWARD, "float32", *sizes), LinearCall(*drop_rule(options.p)))


def dropout_linear_backward(options: LinearOptions, threads: int, **arrays: Strided) -> Launch:
    sizes = _sizes(options, (arrays.get("x") or arrays["dx"]).shape, arrays["dy"].shape[-1], arrays)
    program = make_program(BACKWARD, "float32", *sizes, "dweight" in arrays, threads)
    return Launch(program, LinearCall(*drop_rule(options.p)))
