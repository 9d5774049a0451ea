"""Any CPU kernel as an XLA custom call. Plans are made here, when a program is lowered."""

import functools
from collections.abc import Collection
from typing import Any

import jax

from keepbit._contract.arrays import ArrayInfo, Shape
from keepbit._contract.kernel import Kernel
from keepbit._cpu.operators import prepare
from keepbit._cpu.program import Launch
from keepbit._cpu.threads.teams import get_num_threads
from keepbit._cpu.xla.launch import handler_address, make_request
from keepbit._strides.axes import Strided, contiguous
from keepbit.jax._namespace import Operands, Results
from keepbit.jax._operands import NUMBERS, WHERE_BITS


@functools.cache
def _target() -> str:
    jax.ffi.register_ffi_target("keepbit", jax.ffi.pycapsule(handler_address()), platform="cpu")
    return "keepbit"


def custom_call(launch: Launch, operands: Operands, results: Operands) -> Results:
    """Operands, and the results' types, have the names of the call's fields. All are row-major."""
    arrays = [name for name in operands if name not in NUMBERS]
    numbers = [name for name in operands if name in NUMBERS]
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results.values()]
    request = make_request(launch, arrays, numbers, list(results))
    return jax.ffi.ffi_call(_target(), types)(
        *(operands[name] for name in (*arrays, *numbers)), request=request
    )


def launch(kernel: Kernel, options: Any, operands: Operands, heads_last: Collection[str] = ()) -> Operands:
    """The results by name. The arrays named in `heads_last` lie in memory with axes -2 and -3 swapped.

    XLA cancels those swaps against the caller's, so the kernel works on the caller's own buffers.
    """

    def stored(name: str, sizes: Shape) -> Shape:
        return (*sizes[:-3], sizes[-2], sizes[-3], sizes[-1]) if name in heads_last else sizes

    def swapped(arrays: Operands) -> Operands:
        return {name: x.swapaxes(-2, -3) if name in heads_last else x for name, x in arrays.items()}

    operands = {"where" if name == WHERE_BITS else name: x for name, x in operands.items()}
    infos = {name: ArrayInfo(x.shape, x.dtype.name) for name, x in operands.items() if name not in NUMBERS}
    results = {name: ArrayInfo(x.shape, x.dtype) for name, x in kernel.describe(options, **infos).items()}
    layouts = {
        name: Strided(x.dtype, x.shape, stored(name, contiguous(x.dtype, stored(name, x.shape)).strides))
        for name, x in (infos | results).items()
    }
    types = {name: ArrayInfo(stored(name, result.shape), result.dtype) for name, result in results.items()}
    arrays = custom_call(prepare(kernel, options, get_num_threads(), layouts), swapped(operands), types)
    return swapped(dict(zip(results, arrays, strict=True)))
