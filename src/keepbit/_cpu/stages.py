"""Copying between an array of any strides and type, and contiguous scratch."""

from keepbit._contract.masks import BIT
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.lanes import from_bits, item_size, lanes, minimum, select, splat
from keepbit._cpu.simd.loops import count_up, if_else, vector_steps
from keepbit._cpu.simd.memory import load, load_stored, pointer, shifted, store
from keepbit._cpu.simd.shuffles import transpose
from keepbit._cpu.simd.values import (
    BF16,
    F16,
    F32,
    F64,
    FLAG,
    I64,
    U8,
    U16,
    U32,
    U64,
    Index,
    Pointer,
    Value,
    spread,
)
from keepbit._strides.axes import TYPE_CODES

_FLOAT16, _BFLOAT16, _FLOAT32 = (TYPE_CODES[dtype] for dtype in ("float16", "bfloat16", "float32"))
_BIT = TYPE_CODES[BIT]


@traced
def _move(destination: Pointer, source: Pointer, count: int) -> None:
    stored = load_stored(source, count)
    store(destination, stored != 0 if destination.element == FLAG != source.element else stored)


@traced
def _copy_vectors(destination: Pointer, source: Pointer, count: Index, width: int) -> None:
    for first in count_up(0, count, width):
        at = minimum(first, count - width)  # the last vector steps back, to end with the run
        _move(destination + at, source + at, width)


@traced
def _repeat(destination: Pointer, source: Pointer, count: Index) -> None:
    _move(destination, source, 1)
    repeated = spread(load_stored(destination, 1), destination.element, lanes(destination))
    for step in vector_steps(destination, 0, count, registers=1, limit=count):
        step.store(destination, repeated)


@routine
def copy_run(
    destination: Pointer, destination_stride: int, source: Pointer, source_stride: int, count: int
) -> None:
    """Copy and convert `count` elements, with strides in bytes. The two must not overlap."""
    is_packed, fills_vector = destination_stride == item_size(destination), count >= lanes(destination)
    both_packed = is_packed & (source_stride == item_size(source))
    if both_packed & fills_vector:
        _copy_vectors(destination, source, count, lanes(destination))
    elif both_packed & (count >= 4):
        _copy_vectors(destination, source, count, 4)
    elif is_packed & fills_vector & (source_stride == 0):
        _repeat(destination, source, count)
    else:
        while count > 0:
            _move(destination, source, 1)
            destination, source = shifted(destination, destination_stride), shifted(source, source_stride)
            count -= 1


@routine
def add_run(sums: Pointer, terms: Pointer, start: int, end: int) -> None:
    """The last terms go one by one, since what follows them may be another chunk's."""
    at = start
    while at + lanes(terms) <= end:
        store(sums + at, load(sums + at) + load(terms + at))
        at += lanes(terms)
    while at < end:
        sums[at] += terms[at]
        at += 1


@routine
def gather_floats(destination: Pointer, source: int, type_code: int, stride: int, count: int) -> None:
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


@traced
def flags_origin(array: int, type_code: int) -> int:
    """What `gather_flags` counts from: the array's address, which for a `BitMask` is in bits."""
    return select(type_code == _BIT, array * 8, array)


@traced
def _unpack_bits(destination: Pointer, source: Index, stride: Index, count: Index) -> None:
    for fills_vectors in if_else((stride == 1) & (count >= 16)):
        if fills_vectors:
            for first in count_up(0, count, 16):
                at = minimum(first, count - 16)
                start = source + at
                # Only the two or three bytes that hold these bits may be read.
                low, high = pointer(U16, start >> 3)[0].to(I64), pointer(U8, (start + 15) >> 3)[0].to(I64)
                bits = (low | high << 16) >> (start & 7)
                store(destination + at, from_bits(bits, splat(0.0, F32, 16 // lanes(F32))))
        else:
            for at in count_up(0, count):
                place = source + at * stride
                store(destination + at, ((pointer(U8, place >> 3)[0].to(I64) >> (place & 7)) & 1) != 0)


@routine
def gather_flags(destination: Pointer, source: int, type_code: int, stride: int, count: int) -> None:
    """Fill contiguous `destination` with bytes that are 0 where the bits, bools or integers are."""
    size = type_code >> 4
    if type_code == _BIT:
        _unpack_bits(destination, source, stride, count)
    elif size == 1:
        copy_run(destination, 1, pointer(FLAG, source), stride, count)
    elif size == 2:
        copy_run(destination, 1, pointer(U16, source), stride, count)
    elif size == 4:
        copy_run(destination, 1, pointer(U32, source), stride, count)
    else:
        copy_run(destination, 1, pointer(U64, source), stride, count)


@routine
def gather_alike(destination: Pointer, source: int, type_code: int, stride: int, count: int) -> None:
    """As `gather_floats`, for a source of the destination's own type."""
    copy_run(destination, item_size(destination), pointer(destination, source), stride, count)


@routine
def scatter_floats(destination: int, type_code: int, stride: int, source: Pointer, count: int) -> None:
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
def is_float_type(type_code: Value, model: Pointer) -> Value:
    return type_code == TYPE_CODES[model.element.name]


@traced
def is_flag_type(type_code: Value) -> Value:
    return type_code >> 4 == 1


@traced
def transpose_square(destination: tuple[Pointer, Index], source: tuple[Pointer, Index], size: int) -> None:
    """Each side is (pointer, elements from one row to the next). Rows are stored first to last."""
    (target, target_pitch), (origin, origin_pitch) = destination, source
    rows = [load_stored(origin + number * origin_pitch, size) for number in range(size)]
    for number, column in enumerate(transpose(rows)):
        store(target + number * target_pitch, column)
