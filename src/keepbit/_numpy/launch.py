"""Run any kernel on NumPy arrays."""

import functools
from typing import Any

import numpy as np

from keepbit._contract.arrays import ArrayInfo
from keepbit._contract.kernel import Kernel, Result
from keepbit._cpu import records
from keepbit._cpu.operators import prepare
from keepbit._cpu.program import PLAN_CACHE_SIZE, Launch, run
from keepbit._cpu.threads.teams import default_team, get_num_threads
from keepbit._numpy.arrays import Array, Destination, address, empty_like, layout
from keepbit._strides.axes import Strided

Layouts = tuple[tuple[str, Strided], ...]


@functools.lru_cache(PLAN_CACHE_SIZE)
def _describe(kernel: Kernel, options: Any, operands: Layouts) -> dict[str, Result]:
    return kernel.describe(options, **{name: ArrayInfo(x.shape, x.dtype) for name, x in operands})


@functools.lru_cache(PLAN_CACHE_SIZE)
def _prepare(kernel: Kernel, options: Any, threads: int, arrays: Layouts) -> Launch:
    return prepare(kernel, options, threads, dict(arrays))


def _layouts(arrays: dict[str, Array]) -> Layouts:
    return tuple(zip(arrays, map(layout, arrays.values()), strict=True))


def launch(kernel: Kernel, options: Any, into: Array | None = None, /, **operands: Any) -> dict[str, Array]:
    """The results by name. `into` is the caller's `out=`, which is checked, and gets the first."""
    fields = {"seed": operands.pop("seed")} if "seed" in operands else {}
    arrays = {name: array for name, array in operands.items() if array is not None}
    results: dict[str, Array] = {}
    if into is not None:
        destination = Destination(into)
        results[kernel.results[0]] = destination.array
        arrays = {name: destination.safe_input(array) for name, array in arrays.items()}
    given = _layouts(arrays)
    for name, (shape, dtype, like, _) in _describe(kernel, options, given).items():
        if name not in results:
            results[name] = np.empty(shape, dtype) if like is None else empty_like(arrays[like], dtype)
    program, call = _prepare(kernel, options, get_num_threads(), given + _layouts(results))
    for name, array in (arrays | results).items():
        fields[name] = address(array)
    run(program, records.pack_flat(call._replace(**fields)), default_team())
    return results if into is None else results | {kernel.results[0]: destination.result()}
