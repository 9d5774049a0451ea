"""`keepbit warmup`. A kernel depends only on its operator and type, so one tiny call compiles it."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
from tqdm import tqdm

from keepbit._cpu import cache
from keepbit._cpu.linear.launch import linear_backward_program, linear_program
from keepbit._cpu.threads.records import Helper
from keepbit._cpu.threads.teams import runner_address
from keepbit._cpu.xla.launch import handler_address
from keepbit._numpy.arrays import Array
from keepbit._numpy.attention import attention_backward
from keepbit._numpy.dropout import dropout, keep_mask
from keepbit._numpy.softmax import masked_softmax, masked_softmax_backward

# Each uses its operator's kernels, forward and backward.
OPERATORS: dict[str, Callable[[Array], object]] = {
    "dropout": lambda x: (dropout(x, seed=0), keep_mask(x.shape, 0.5, seed=0)),
    "softmax": lambda x: masked_softmax_backward(x, masked_softmax(x)),
    "attention": lambda x: attention_backward(x, x, x, x),
}


def _compile(operators: Sequence[str], dtypes: Sequence[str]) -> None:
    steps: dict[str, Callable[[], object]] = {
        "threads": partial(runner_address, "serve", Helper),  # no call needs it where there is one core
        "JAX's handler": handler_address,
    }
    for dtype in dtypes:
        for operator in operators:
            steps[f"{operator} {dtype}"] = partial(OPERATORS[operator], np.ones((2, 2), dtype))
    if "dropout" in operators and "float32" in dtypes:
        steps["dropout_linear"] = partial(linear_program, 1, 32, 1)
        steps["dropout_linear's backward"] = partial(linear_backward_program, 1, 32, 1, True, 1)
    with tqdm(steps.items(), unit="step") as progress:
        for name, step in progress:
            progress.set_description(name)
            step()


def run(operators: Sequence[str], dtypes: Sequence[str]) -> int:
    folder = cache.cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # so as to fail before the wait, where that can be known
    except OSError as error:
        return _fail(error.strerror)
    _compile(operators, dtypes)
    # The cache does without a file that it cannot write, as on a full disk.
    if missing := cache.unstored():
        return _fail(f"{', '.join(missing)} could not be stored")
    print(f"The kernels are ready in {folder}")
    return 0


def _fail(reason: str | None) -> int:
    print(
        f"keepbit: cannot write to the cache folder {cache.cache_folder()} ({reason}); "
        "set KEEPBIT_CACHE_DIR to a folder that can be written",
        file=sys.stderr,
    )
    return 1
