"""A CPU program as an XLA custom call."""

import functools
from typing import Any

import jax

from keepbit._cpu.program import Program
from keepbit._cpu.xla.launch import handler_address, make_request
from keepbit.jax._task import Operands, Results

_NUMBERS = ("seed", "first_index", "query_start")


@functools.cache
def _target() -> str:
    jax.ffi.register_ffi_target("keepbit", jax.ffi.pycapsule(handler_address()), platform="cpu")
    return "keepbit"


def custom_call(
    kernel_name: str, program: Program, call: tuple[Any, ...], operands: Operands, results: Operands
) -> Results:
    """Operands, and the results' types, have the names of `call`'s fields. All are row-major."""
    arrays = [name for name in operands if name not in _NUMBERS]
    numbers = [name for name in operands if name in _NUMBERS]
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results.values()]
    request = make_request(kernel_name, program, call, arrays, numbers, list(results))
    return jax.ffi.ffi_call(_target(), types)(
        *(operands[name] for name in (*arrays, *numbers)), request=request
    )
