"""Copying between an array of any strides and type, and contiguous scratch."""

from typing import Any

from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.lanes import item_size, lanes, minimum, transpose
from keepbit._cpu.simd.memory import load_stored, pointer, shifted, store
from keepbit._cpu.simd.values import BF16, F16, F32, F64, FLAG, U16, U32, U64, Pointer, Value, spread
from keepbit._strides.axes import TYPE_CODES

_FLOAT16, _BFLOAT16, _FLOAT32 = (TYPE_CODES[dtype] for dtype in ("float16", "bfloat16", "float32"))


@traced
def _move(destination: Pointer, source: Pointer, count: int) -> None:
    stored = load_stored(source, count)
    store(destination, stored != 0 if destination.element == FLAG != source.element else stored)


@traced
def _repeat(destination: Pointer, count: int) -> None:
    """Repeat the element at `destination`."""
    store(destination, spread(load_stored(destination, 1), destination.element, count))


@routine
def copy_run(destination: Any, destination_stride: int, source: Any, source_stride: int, count: int) -> None:
    """Copy and convert `count` elements, with strides in bytes. The two must not overlap."""
    step, done = lanes(destination), 0
    if count >= step and destination_stride == item_size(destination) and source_stride == item_size(source):
        while done < count:
            at = minimum(done, count - step)  # the last vector steps back, to end with the run
            _move(destination + at, source + at, step)
            done += step
    elif count >= step and destination_stride == item_size(destination) and source_stride == 0:
        while done < count:
            at = minimum(done, count - step)
            _move(destination + at, source, 1)
            _repeat(destination + at, step)
            done += step
    else:
        while done < count:
            _move(shifted(destination, done * destination_stride), shifted(source, done * source_stride), 1)
            done += 1


@routine
def gather_floats(destination: Any, source: int, type_code: int, stride: int, count: int) -> None:
    """Fill contiguous `destination` from floats whose type is known only now."""
    size = item_size(destination)
    if type_code == _FLOAT32:
        copy_run(destination, size, pointer(F32, source), stride, count)
    elif type_code == _BFLOAT16:
        copy_run(destination, size, pointer(BF16, source), stride, count)
    elif type_code == _FLOAT16:
        copy_run(destination, size, pointer(F16, source), stride, count)
    else:
        copy_run(destination, size, pointer(F64, source), stride, count)


@routine
def gather_flags(destination: Any, source: int, type_code: int, stride: int, count: int) -> None:
    """Fill contiguous `destination` with bytes that are 0 where the bools or integers are."""
    size = type_code >> 4
    if size == 1:
        copy_run(destination, 1, pointer(FLAG, source), stride, count)
    elif size == 2:
        copy_run(destination, 1, pointer(U16, source), stride, count)
    elif size == 4:
        copy_run(destination, 1, pointer(U32, source), stride, count)
    else:
        copy_run(destination, 1, pointer(U64, source), stride, count)


@routine
def gather_alike(destination: Any, source: int, type_code: int, stride: int, count: int) -> None:
    """As `gather_floats`, for a source of the destination's own type."""
    copy_run(destination, item_size(destination), pointer(destination, source), stride, count)


@routine
def scatter_floats(destination: int, type_code: int, stride: int, source: Any, count: int) -> None:
    size = item_size(source)
    if type_code == _FLOAT32:
        copy_run(pointer(F32, destination), stride, source, size, count)
    elif type_code == _BFLOAT16:
        copy_run(pointer(BF16, destination), stride, source, size, count)
    elif type_code == _FLOAT16:
        copy_run(pointer(F16, destination), stride, source, size, count)
    else:
        copy_run(pointer(F64, destination), stride, source, size, count)


@traced
def is_float_type(type_code: Value, model: Pointer) -> Any:
    return type_code == TYPE_CODES[model.element.name]


@routine
def is_flag_type(type_code: int) -> bool:
    return type_code >> 4 == 1


@traced
def transpose_square(destination: tuple[Pointer, Any], source: tuple[Pointer, Any], size: int) -> None:
    """Each side is (pointer, elements from one row to the next). Rows are stored first to last."""
    rows = [load_stored(source[0] + number * source[1], size) for number in range(size)]
    for number, column in enumerate(transpose(rows)):
        store(destination[0] + number * destination[1], column)
