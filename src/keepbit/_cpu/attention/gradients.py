"""Backward's first and last passes: clearing dbias, and summing the copies of a gradient."""

from typing import Any

from keepbit._cpu.attention.plan import SUM_CHUNK
from keepbit._cpu.simd.bridge import hot_routine, routine
from keepbit._cpu.simd.lanes import item_size, lanes, minimum, splat
from keepbit._cpu.simd.memory import fill_bytes, load, on_stack, pointer, store
from keepbit._cpu.stages import scatter_floats
from keepbit._cpu.walks import for_each_run, run_stride

_BLOCK = 1024


@routine
def target_of(gradient: Any, array: int, shared: int, split: int) -> int:
    """The address that a chunk writes a gradient to."""
    return shared + gradient.offset + split * gradient.split_stride if gradient.in_scratch else array


@routine
def clear_dbias(dbias: Any, array: int, shared: int, chunk: int, compute: Any) -> None:
    start = chunk * SUM_CHUNK
    count = minimum(SUM_CHUNK, dbias.copies * dbias.elements - start)
    fill_bytes(pointer(compute, target_of(dbias, array, shared, 0)) + start, 0, count * item_size(compute))


@routine
def _scatter_run(context: Any, tally: int, offset: int, done: int, length: int) -> int:
    sums, array, type_code, stride = context
    scatter_floats(array + offset, type_code, stride, sums + done, length)
    return tally


@hot_routine
def sum_copies(gradient: Any, array: int, shared: int, chunk: int, compute: Any) -> None:
    """Do nothing unless `chunk` is this gradient's. The order of the sum is fixed."""
    first = (chunk - gradient.first_chunk) * SUM_CHUNK
    if not gradient.in_scratch or first < 0:
        return
    copies, sums = pointer(compute, shared + gradient.offset), on_stack(compute, _BLOCK)
    for start in range(first, minimum(first + SUM_CHUNK, gradient.elements), _BLOCK):
        count = minimum(_BLOCK, gradient.elements - start)
        for at in range(0, count, lanes(sums)):
            total = splat(0.0, sums)
            for copy in range(gradient.copies):
                total += load(copies + (copy * gradient.elements + start + at))
            store(sums + at, total)
        context = sums, array, gradient.type_code, run_stride(gradient.walk)
        for_each_run(gradient.walk, start, count, _scatter_run, context)
