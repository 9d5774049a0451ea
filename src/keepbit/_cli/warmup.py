"""`keepbit warmup`. A routine depends only on its operator and type, so it compiles without a call."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from tqdm import tqdm

from keepbit._contract.arrays import compute_type
from keepbit._cpu import cache
from keepbit._cpu.choice import launch as choice
from keepbit._cpu.dropout import launch as dropout
from keepbit._cpu.graph import launch as graph
from keepbit._cpu.operators import OPERATORS
from keepbit._cpu.program import Routine
from keepbit._cpu.threads.records import Helper
from keepbit._cpu.threads.teams import runner_address
from keepbit._cpu.xla.launch import handler_address


def _routines(operator: str, dtype: str) -> list[tuple[Routine, str]]:
    """Those that the operator runs on data of this type, each with the type that it runs in."""
    own = [(routine, dtype) for routine in OPERATORS[operator].ROUTINES if dtype in routine.dtypes]
    in_other_types = {
        "dropout": [(dropout.ROUTINE, dropout.MASK_DTYPE)],
        "choice": [(choice.UNIFORM, "float32")],
        "graph": [(graph.SEGMENTS, compute_type(dtype)), (dropout.ROUTINE, compute_type(dtype))],
    }
    return own + in_other_types.get(operator, [])


def _compile(operators: Sequence[str], dtypes: Sequence[str]) -> None:
    steps: dict[str, Callable[[], object]] = {
        "threads": partial(runner_address, "serve", Helper),  # no call needs it where there is one core
        "JAX's handler": handler_address,
    }
    if "dropout" in operators:  # `dropout_linear` is a form of it
        operators = [*operators, "linear"]
    for operator, data_type in product(operators, dtypes):
        for routine, dtype in _routines(operator, data_type):
            steps[f"{routine.name} {dtype}"] = partial(routine.address, dtype)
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
