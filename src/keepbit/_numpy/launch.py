"""Run any kernel on NumPy arrays."""

from typing import Any

import numpy as np

from keepbit._contract.kernel import Kernel
from keepbit._cpu import records
from keepbit._cpu.operators import prepare
from keepbit._cpu.program import run
from keepbit._cpu.threads.teams import default_team, get_num_threads
from keepbit._numpy.arrays import Array, Destination, address, empty_like, info, layout


def launch(kernel: Kernel, options: Any, into: Array | None = None, /, **operands: Any) -> dict[str, Array]:
    """The results by name. `into` is the caller's `out=`, which is checked, and gets the first."""
    numbers = {"seed": operands.pop("seed")} if "seed" in operands else {}
    arrays = {name: array for name, array in operands.items() if array is not None}
    wanted = kernel.describe(options, **{name: info(array) for name, array in arrays.items()})
    results: dict[str, Array] = {}
    if into is not None:
        destination = Destination(into)
        results[kernel.results[0]] = destination.array
        arrays = {name: destination.safe_input(array) for name, array in arrays.items()}
    for name, (shape, dtype, like, _) in wanted.items():
        if name not in results:
            results[name] = np.empty(shape, dtype) if like is None else empty_like(arrays[like], dtype)
    arrays |= results
    layouts = {name: layout(array) for name, array in arrays.items()}
    program, call = prepare(kernel, options, get_num_threads(), layouts)
    call = call._replace(**numbers, **{name: address(array) for name, array in arrays.items()})
    run(program, records.pack_flat(call), default_team())
    return results if into is None else results | {kernel.results[0]: destination.result()}
