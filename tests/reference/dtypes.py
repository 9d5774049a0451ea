"""The four float types, and how they mix."""

import numpy as np

try:
    from ml_dtypes import finfo  # importing it also teaches NumPy the name "bfloat16"
except ImportError:  # `make gpu-check` installs nothing; the other three types still work
    from numpy import finfo

__all__ = ["BFLOAT16", "FLOATS", "HAS_LONG_DOUBLE", "compute_type", "finfo", "promoted_type"]

BFLOAT16 = "bfloat16"
FLOATS = ("float16", BFLOAT16, "float32", "float64")
# On Windows, and on macOS for arm64, a long double is a float64.
HAS_LONG_DOUBLE = np.finfo(np.longdouble).nmant > np.finfo(np.float64).nmant


def compute_type(dtype):
    return np.float64 if np.dtype(dtype).name == "float64" else np.float32


def promoted_type(*dtypes):
    names = {np.dtype(dtype).name for dtype in dtypes}
    if len(names) == 1:
        return np.dtype(names.pop())
    return np.dtype("float64" if "float64" in names else "float32")
