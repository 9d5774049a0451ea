"""Dropout's programs and calls."""

import functools
from typing import NamedTuple

from keepbit._contract.arrays import Shape
from keepbit._contract.dropout import keep_scale, threshold
from keepbit._cpu.program import PLAN_CACHE_SIZE, Program, make_program
from keepbit._cpu.records import Unsigned
from keepbit._layout.axes import Strided
from keepbit._layout.dropout import plan_dropout


class DropoutCall(NamedTuple):
    """An absent array has address 0."""

    threshold: Unsigned
    keep_scale: float
    seed: Unsigned = 0
    first_index: int = 0
    x: int = 0
    out: int = 0
    bits: int = 0
    bias: int = 0
    residual: int = 0
    accumulate: bool = False  # `residual` is `out`, and the dropped value is rounded before it is added


@functools.lru_cache(64)
def drop_rule(p: float) -> tuple[int, float]:
    """A call's `threshold` and `keep_scale`. At `p=1` both are 0."""
    return threshold(p) % 2**64, keep_scale(p)


@functools.lru_cache(PLAN_CACHE_SIZE)
def dropout_program(
    x: Strided | None,
    out: Strided | None,
    bias: Strided | None,
    residual: Strided | None,
    mask_shape: Shape,
    whole: Shape | None,
    has_bits: bool,
) -> Program:
    """See `plan_dropout`."""
    plan = plan_dropout(x, out, bias, residual, mask_shape, whole, has_bits)
    return make_program("dropout.kernel", "dropout", out.dtype if out else "float32", plan, DropoutCall)
