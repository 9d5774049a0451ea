"""Between the stored float types and the compute type."""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from keepbit._gpu.launch import INTERPRETED

HIDDEN = tl.constexpr(-math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST_FLOAT32 = tl.constexpr(torch.finfo(torch.float32).min)
_LARGEST_TF32 = tl.constexpr(2.0**128 - 2.0**117)
_LOWEST_FLOAT64 = tl.constexpr(torch.finfo(torch.float64).min)


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def kernel_compute_type(dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if dtype == torch.float64 else tl.float32


def to_pattern(value: float, dtype: torch.dtype) -> int:
    """The bits of a kernel's argument in the compute type, so that only float64 data takes any float64."""
    wide = dtype == torch.float64
    return int(np.float64(value).view(np.int64) if wide else np.float32(value).view(np.int32))


@triton.jit
def from_pattern(pattern: tl.tensor, COMPUTE: tl.constexpr) -> tl.tensor:
    return pattern.to(tl.int64 if COMPUTE.is_fp64() else tl.int32).to(COMPUTE, bitcast=True)


@triton.jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values) < float("inf")


@triton.jit
def divide(above: tl.tensor, below: tl.tensor) -> tl.tensor:
    """Rounded correctly. In float32, `/` may be 2 units off."""
    return above / below if above.dtype.is_fp64() else tl.div_rn(above, below)


@triton.jit
def lowest(like: tl.tensor, COMPUTE: tl.constexpr) -> tl.tensor:
    """A first maximum. One above -inf leaves the weights of a row that sees nothing at 0."""
    return tl.full(like.shape, _LOWEST_FLOAT64 if COMPUTE.is_fp64() else LOWEST_FLOAT32, COMPUTE)


@triton.jit
def widen(values: tl.tensor, COMPUTE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and values.dtype == tl.bfloat16:  # the interpreter's own conversion loses subnormals
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(COMPUTE)


@triton.jit
def load_float(pointers: tl.tensor, in_bounds: tl.tensor | None, COMPUTE: tl.constexpr) -> tl.tensor:
    """Lanes out of bounds hold anything."""
    return widen(tl.load(pointers, mask=in_bounds), COMPUTE)


@triton.jit
def already_rounded(values: tl.tensor) -> tl.tensor:
    """The same float32 values, with their origin hidden from the compiler.

    AMD's would merge their last product or sum with a conversion to float16, and may then round only once.
    """
    unknown_zero = tl.num_programs(2) - 1
    return (values.to(tl.int32, bitcast=True) | unknown_zero).to(tl.float32, bitcast=True)


@triton.jit
def narrow(values: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Round to nearest, with ties to even."""
    if INTERPRETED and STORED.is_bf16():  # the interpreter's own conversion truncates
        pattern = values.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = (pattern + 0x7FFF + ((pattern >> 16) & 1)) >> 16
        values = tl.where(values != values, 0x7FC0, rounded).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values.to(STORED)


@triton.jit
def round_to_tf32(values: tl.tensor) -> tl.tensor:
    """To nearest, of float32's 13 lowest bits. NaN stays, and so does what would overflow."""
    rounded = (values.to(tl.int32, bitcast=True) + 2**12) & -(2**13)
    return tl.where(tl.abs(values) < _LARGEST_TF32, rounded.to(tl.float32, bitcast=True), values)


@triton.jit
def store_float(pointers: tl.tensor, values: tl.tensor, in_bounds: tl.tensor | None) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask=in_bounds)
