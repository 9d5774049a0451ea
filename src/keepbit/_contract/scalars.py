"""Checks on single options: numbers, flags, axes and shapes."""

import math
import numbers
import operator
import sys
from typing import Any

import numpy as np

from keepbit._contract.arrays import FLOATS, INTEGERS, Shape

MAX_ELEMENTS = 2**63 - 1
_FLOAT32_RANGE = (2.0**-149, (2 - 2.0**-23) * 2.0**127)


def _is_numpy_scalar(value: Any, dtypes: tuple[str, ...]) -> bool:
    return isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0 and value.dtype.name in dtypes


def check_flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if _is_numpy_scalar(value, ("bool",)) or (isinstance(value, int) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{name} is {value!r}; it must be True or False")


def check_integer(name: str, value: Any, wanted: str = "an int") -> int:
    # `operator.index` would fix one of PyTorch's symbolic sizes at the value that it is traced with.
    if type(value) is int or type(value).__name__ == "SymInt":
        return value
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} is {value!r} ({type(value).__name__}); it must be {wanted}")


def check_real(name: str, value: Any, wanted: str) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not (
        isinstance(value, numbers.Real) or _is_numpy_scalar(value, FLOATS + INTEGERS)
    ):
        raise TypeError(f"{name} is {value!r} ({type(value).__name__}); it must be {wanted}")
    try:
        return float(value)
    except OverflowError:
        return math.inf


def check_probability(name: str, value: Any) -> float:
    wanted = "a number from 0 to 1, the chance to drop"
    p = check_real(name, value, wanted)
    if not 0.0 <= p <= 1.0:
        raise ValueError(f"{name} is {value!r}; it must be {wanted}")
    return p


def check_live_probability(name: str, p: Any, training: Any) -> float:
    """0 in eval."""
    p = check_probability(name, p)
    return p if check_flag("training", training) else 0.0


def check_positive(name: str, value: Any) -> float:
    wanted = "a finite number above 0"
    number = check_real(name, value, wanted)
    if not 0.0 < number < math.inf:
        raise ValueError(f"{name} is {value!r}; it must be {wanted}")
    return number


def fitted_factor(factor: float, dtype: str) -> float:
    """A positive factor, kept from rounding to 0 or to infinity in the compute type of `dtype`."""
    low, high = (math.ulp(0.0), sys.float_info.max) if dtype == "float64" else _FLOAT32_RANGE
    return min(max(factor, low), high)


def split_temperature(temperature: float, scale: float = 1.0) -> tuple[float, float]:
    """`(rest, step)`, such that `scale / temperature` is `scale / rest * step * step`.

    `step` is a power of 2, and is 1 unless that quotient nears the ends of float32. All three factors lie on
    one side of 1, so no product overflows or underflows before the last would.
    """
    for step in (2.0**100, 2.0**50):
        if scale / temperature > step * step:
            return temperature * step * step, step
        if scale / temperature < 1 / (step * step):
            return temperature / step / step, 1 / step
    return temperature, 1.0


def check_seed(seed: Any, wanted: str = "an int") -> int:
    """Return the seed in [0, 2**64). `wanted` names the front end's own sources of seeds too."""
    number = check_integer("seed", seed, wanted)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"seed is {number}; it must be at least -2**63 and below 2**64")
    return number % 2**64


def check_axis(name: str, value: Any, rank: int) -> int:
    axis = check_integer(name, value)
    if not -rank <= axis < rank:
        wanted = f"it must be from {-rank} to {rank - 1}" if rank else "give the array an axis first"
        raise ValueError(f"{name} is {axis}, but the array has {rank} axes; {wanted}")
    return axis % rank


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Read an option that is one number or several."""
    if isinstance(value, (tuple, list, range, set, frozenset)) or getattr(value, "ndim", 0) > 0:
        return tuple(value)
    return (value,)


def is_fixed(size: int) -> bool:
    """False for a size that PyTorch is tracing: to compare it would narrow the range that it exports with."""
    tracer = sys.modules.get("torch.fx.experimental.symbolic_shapes")
    return tracer is None or tracer.has_static_value(size)


def check_shape(name: str, value: Any) -> Shape:
    shape = tuple(check_integer(f"a size in {name}", size) for size in as_tuple(value))
    if any(size < 0 for size in shape):
        raise ValueError(f"{name} is {shape}; each size must be 0 or more")
    if any(is_fixed(count) and count > MAX_ELEMENTS for count in (math.prod(shape), *shape)):
        raise ValueError(f"{name} is {shape}; it must have under 2**63 elements")
    return shape
