"""What `.ci/install-check` runs in a new environment that has no framework."""

import importlib
import sys
from pathlib import Path

import numpy as np

import keepbit

package = Path(keepbit.__file__).parent
assert package.is_relative_to(sys.prefix), f"keepbit came from {package}"
assert (package / "py.typed").exists()

x = np.random.default_rng(0).standard_normal((2, 40, 16), np.float32)
y, keep = keepbit.dropout(x, 0.5, seed=1, return_mask=True)
assert keep.nbytes == x.size // 8
assert np.array_equal(y, np.where(keep.to_bool(), 2 * x, 0))
assert np.array_equal(keepbit.dropout_backward(x, keep, 0.5), y)

weights = keepbit.dropout(keepbit.masked_softmax(x @ x.mT, causal=True, scale=0.25), 0.1, seed=2)
assert np.allclose(keepbit.attention(x, x, x, causal=True, dropout_p=0.1, seed=2), weights @ x, atol=1e-4)

for extra in ("torch", "jax", "flax"):
    try:
        importlib.import_module(f"keepbit.{extra}")
    except ImportError as error:
        assert f'pip install ".[{extra}]"' in str(error), error
    else:
        raise AssertionError(f"keepbit.{extra} was imported without its framework")
print("first use: ok")
