"""Run any kernel on NumPy arrays."""

from typing import Any

import numpy as np

from keepbit._contract.kernel import Kernel
from keepbit._cpu.operators import prepare
from keepbit._cpu.program import Run, bind
from keepbit._cpu.threads.teams import default_team, get_num_threads
from keepbit._numpy.arrays import Array, Destination, address, dtype_name
from keepbit._strides.axes import Strided
from keepbit._strides.replay import prepared
from keepbit._strides.results import result_layouts

_INTO = "into"  # stands for the first result among the arrays, where the caller brings it


def _prepare(kernel: Kernel, threads: int, options: Any, arrays: Any) -> tuple[Run, tuple[Any, ...]]:
    """What runs the kernel, and the results to allocate."""
    given = {name: Strided(dtype_name(dtype), shape, strides) for name, dtype, shape, strides in arrays}
    operands = {name: layout for name, layout in given.items() if name != _INTO}
    results = result_layouts(kernel, options, operands, follows_order=False)
    if _INTO in given:
        del results[kernel.results[0]]
        operands[kernel.results[0]] = given[_INTO]
    layouts = operands | results
    run = bind(prepare(kernel, options, threads, layouts), default_team(), list(layouts), address)
    return run, tuple(  # A reversed axis of size 1 hands on its stride, which `torch.from_numpy` refuses.
        (name, shape, np.dtype(dtype), tuple(map(abs, steps)))
        for name, (dtype, shape, steps) in results.items()
    )


def launch(
    kernel: Kernel, options: Any, into: Array | None = None, /, seed: Any = 0, **operands: Any
) -> dict[str, Array]:
    """The results by name. `into` is the caller's `out=`, which is checked, and gets the first."""
    if into is not None:
        destination = Destination(into)
        operands = {name: destination.safe_input(x) for name, x in operands.items() if x is not None}
        operands[_INTO] = destination.array
    signatures, arrays, results = [], [], {}
    for name, array in operands.items():
        if array is not None:
            signatures.append((name, array.dtype, array.shape, array.strides))
            arrays.append(array)
    run, wanted = prepared(_prepare, kernel, get_num_threads(), options, tuple(signatures))
    for name, shape, dtype, strides in wanted:
        results[name] = array = np.ndarray(shape, dtype, None, 0, strides)
        arrays.append(array)
    run(seed, arrays)
    return results if into is None else {kernel.results[0]: destination.result()} | results
