"""Dropout's routines. One draws a mask, applies one, or does both. The other checks a dropped copy."""

from typing import NamedTuple

from keepbit._contract.dropout import DropoutOptions, MaskOptions, keep_scale, threshold
from keepbit._cpu.dropout.plan import plan_dropout
from keepbit._cpu.program import Launch, Routine, make_program
from keepbit._cpu.records import Unsigned
from keepbit._cpu.schedule import AnyPlan, schedule
from keepbit._strides.axes import Strided


class DropoutCall(NamedTuple):
    """An absent array has address 0."""

    threshold: Unsigned
    keep_scale: float
    first_index: int = 0
    accumulate: bool = False  # `residual` is `out`, and the dropped value is rounded before it is added
    seed: Unsigned = 0
    x: int = 0
    out: int = 0
    bits: int = 0
    bias: int = 0
    residual: int = 0


class ChecksumCall(NamedTuple):
    keep_scale: float
    x: int = 0
    size: int = 0
    bits: int = 0
    out: int = 0
    sums: int = 0


CHECKSUM_CHUNKS = 16  # whatever the team, so that the sums do not depend on it
CHECKSUM_BYTES = CHECKSUM_CHUNKS * 32 * 8  # a sum for each lane of a word, in the widest type


def _plan_checksum() -> AnyPlan:
    return AnyPlan(schedule([CHECKSUM_CHUNKS], own_bytes=0))


ROUTINE = Routine("dropout.kernel", "dropout", plan_dropout, DropoutCall)
CHECKSUM = Routine("dropout.checksum", "checksum", _plan_checksum, ChecksumCall)
ROUTINES = (ROUTINE, CHECKSUM)
MASK_DTYPE = "float32"  # whose routine draws a mask that comes without data


def drop_rule(p: float) -> tuple[int, float]:
    """A call's `threshold` and `keep_scale`. At `p=1` both are 0."""
    return threshold(p) % 2**64, keep_scale(p)


def dropout(
    options: DropoutOptions,
    threads: int,
    x: Strided | None = None,
    out: Strided | None = None,
    bits: Strided | None = None,
    bias: Strided | None = None,
    residual: Strided | None = None,
) -> Launch:
    box, dtype = options.box, out.dtype if out else MASK_DTYPE
    program = make_program(ROUTINE, dtype, x, out, bias, residual, box.shape, box.whole, bits is not None)
    return Launch(program, DropoutCall(*drop_rule(options.p), box.first_index()))


keep_mask = dropout


def apply_mask(
    options: MaskOptions,
    threads: int,
    x: Strided,
    bits: Strided,
    out: Strided,
    residual: Strided | None = None,
) -> Launch:
    program = make_program(ROUTINE, x.dtype, x, out, None, residual, options.mask_shape, None, True)
    return Launch(program, DropoutCall(*drop_rule(options.p), accumulate=residual is not None))


def checksum(dtype: str, p: float) -> Launch:
    return Launch(make_program(CHECKSUM, dtype), ChecksumCall(keep_scale(p)))
