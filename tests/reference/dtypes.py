"""The four float types, and how they mix."""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = ("float16", "bfloat16", "float32", "float64")


def compute_type(dtype):
    return np.float64 if np.dtype(dtype).name == "float64" else np.float32


def promoted_type(*dtypes):
    names = {np.dtype(dtype).name for dtype in dtypes}
    if len(names) == 1:
        return np.dtype(names.pop())
    return np.dtype("float64" if "float64" in names else "float32")
