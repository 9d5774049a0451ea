"""Moving lanes, and the bits within them."""

import functools
from collections.abc import Sequence

from llvmlite import ir

from keepbit._cpu.simd.values import U32, Element, Value, Vector, builder, constant, shuffle


def reinterpret(value: Vector, element: Element) -> Vector:
    """The same registers, cut into lanes of another size. Low bits come first."""
    width = value.width * value.element.bits // element.bits
    return Value(element, width, [builder().bitcast(raw, element.llvm(width)) for raw in value.registers])


def join(values: Sequence[Vector]) -> Vector:
    """One vector with the registers of them all."""
    return Value(values[0].element, values[0].width, [raw for value in values for raw in value.registers])


def swap_halves(value: Vector) -> Vector:
    """Within each 64-bit lane. Processors shuffle and shift in different units, so using both is quickest."""
    order = [position ^ 1 for position in range(2 * value.width)]
    return reinterpret(reinterpret(value, U32).map(lambda raw: shuffle(raw, raw, order)), value.element)


def halves(value: Vector) -> tuple[Vector, Vector]:
    """The low and the high halves of 64-bit lanes. Each two registers make one of each, in one shuffle."""
    words = reinterpret(value, U32)
    pairs = list(zip(words.registers[::2], words.registers[1::2], strict=True))
    low, high = (
        [shuffle(pair[0], pair[1], list(range(at, 2 * words.width, 2))) for pair in pairs] for at in (0, 1)
    )
    return Value(U32, words.width, low), Value(U32, words.width, high)


def transpose(rows: list[Vector]) -> list[Vector]:
    """Transpose as many registers as each has lanes."""
    width, registers = rows[0].width, [row.registers[0] for row in rows]
    group = min(width, 128 // rows[0].element.bits)  # shuffles are cheap within 128 bits

    def interleave(registers: list[ir.Value], span: int, unit: int) -> list[ir.Value]:
        """One stage of transposing squares of `span` lanes, whose cells have `unit` lanes."""
        half, result = span // 2, list(registers)
        for row in range(width):
            cell = row % span // unit
            source = row - cell * unit + cell // 2 * unit
            order = []
            for position in range(width):
                column = position % span // unit
                inside = cell % 2 * half + column // 2 * unit + position % unit
                order.append(column % 2 * width + position // span * span + inside)
            result[row] = shuffle(registers[source], registers[source + half], order)
        return result

    for span, unit in ((group, 1), (width, group)):
        for _ in range((span // unit).bit_length() - 1):
            registers = interleave(registers, span, unit)
    return [Value(rows[0].element, width, [register]) for register in registers]


def transpose_bits(words: Vector) -> Vector:
    """Transpose the 32 x 32 bits of one 32-lane register, by swapping ever smaller squares."""
    for size in (16, 8, 4, 2, 1):
        low = sum(1 << bit for bit in range(32) if not bit & size)
        stay = constant(U32, [~low & 0xFFFFFFFF if row & size else low for row in range(32)])
        order = [(row ^ size) + (32 if row & size else 0) for row in range(32)]
        moved = (words << size).map(functools.partial(shuffle, order=order), words >> size)
        words = (words & stay) | (moved & ~stay)
    return words
