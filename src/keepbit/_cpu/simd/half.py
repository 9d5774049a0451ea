"""Between the 16-bit floats and float32, rounding to nearest even."""

from llvmlite import ir

from keepbit._cpu.simd import target
from keepbit._cpu.simd.lanes import select
from keepbit._cpu.simd.shuffles import join, reinterpret
from keepbit._cpu.simd.values import BF16, F16, F32, I32, U16, U32, Element, Value, Vector, builder, call_llvm

PAIRED_ORDER = (*range(0, 32, 2), *range(1, 32, 2))  # of 32 elements, after `split_pairs`
_CURRENT_ROUNDING = 4


def _llvm_half(width: int) -> ir.Type:
    return ir.HalfType() if width == 1 else ir.VectorType(ir.HalfType(), width)


def widen(stored: Value) -> Value:
    width, emit = stored.width, builder()
    if stored.element == F16 and target.HAS_FLOAT16:
        return stored.map(
            lambda raw: emit.fpext(emit.bitcast(raw, _llvm_half(width)), F32.llvm(width)), element=F32
        )
    bits = stored.view(U16).to(U32)
    if stored.element == BF16:
        return (bits << 16).view(F32)
    magnitude = (bits & 0x7FFF).view(I32)
    rebiased = (magnitude << 13) + select(magnitude >= 0x7C00, (255 - 31) << 23, (127 - 15) << 23).to(I32)
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    return (select(magnitude < 0x400, subnormal, rebiased).view(U32) | ((bits & 0x8000) << 16)).view(F32)


def round_to(value: Value, element: Element) -> Value:
    width, emit, bits = value.width, builder(), value.view(U32)
    if element == BF16:
        rounded = select(value != value, bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
        return (rounded >> 16).to(U16).view(BF16)
    if target.HAS_FLOAT16 and target.HAS_MASK_REGISTERS and width == 16:
        # This form can round straight into memory, and the one that LLVM may choose cannot.
        name, halves = "llvm.x86.avx512.mask.vcvtps2ph.512", F16.llvm(width)
        settings = I32.llvm()(_CURRENT_ROUNDING), halves(None), U16.llvm()(0xFFFF)
        return value.map(lambda raw: call_llvm(name, halves, raw, *settings), element=F16)
    if target.HAS_FLOAT16:
        return value.map(
            lambda raw: emit.bitcast(emit.fptrunc(raw, _llvm_half(width)), F16.llvm(width)), element=F16
        )
    magnitude = (bits & 0x7FFFFFFF).view(I32)
    normal = (magnitude - ((127 - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # Adding 0.5 leaves exactly float16's subnormal places, rounded, in the low bits.
    subnormal = (magnitude.view(F32) + 0.5).view(I32) - (126 << 23)
    finite = select(magnitude < (127 - 14) << 23, subnormal, normal)
    result = select(magnitude > 0x7F800000, 0x7E00, select(magnitude >= (127 + 16) << 23, 0x7C00, finite))
    return (result.view(U32) | ((bits >> 16) & 0x8000)).to(U16).view(F16)


def split_pairs(pairs: Vector) -> Vector:
    """Widen two bfloat16 from each 32-bit lane: all the first, then all the second. No lane moves."""
    return join([pairs << 16, pairs & 0xFFFF0000]).view(F32)


def join_pairs(value: Vector) -> Vector:
    """Round, and undo `split_pairs`. Only for arithmetic on bfloat16, whose NaNs have nothing to round."""
    registers, half = value.view(U32).split(), len(value.registers) // 2
    first, second = join(registers[:half]), join(registers[half:])
    high = reinterpret(first >> 16 | second & 0xFFFF0000, U16)
    low = reinterpret(first & 0xFFFF | second << 16, U16)
    return reinterpret(select(low | high & 1 > 0x8000, high + 1, high), U32)
