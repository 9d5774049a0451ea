"""Fetching the next chunk's rows from memory while this chunk multiplies.

A product reads nothing but scratch, so the memory would idle, and then the core would wait while it packs.
The lookahead is a stack of matrices, counted in bytes. Its first number says where its top lies.
"""

from keepbit._cpu.matrices import Matrix
from keepbit._cpu.schedule import CACHE_LINE, LOOKAHEAD_NUMBERS
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.memory import address, prefetch
from keepbit._cpu.simd.values import Pointer

_FIELDS = len(Matrix._fields)
_BYTES_A_FETCH = 8 * CACHE_LINE  # more at once would stall the core, which can await only so many lines


@traced
def clear_lookahead(lookahead: Pointer) -> None:
    lookahead[0] = 0


@routine
def look_ahead_to(lookahead: Pointer, rows: Matrix) -> None:
    """What is added last is fetched first. Any address is safe."""
    if rows.rows > 0 and rows.columns > 0 and lookahead[0] + _FIELDS < LOOKAHEAD_NUMBERS:
        top = lookahead + lookahead[0]
        top[1], top[2], top[3], top[4] = address(rows.start), rows.pitch, rows.rows, rows.columns
        lookahead[0] += _FIELDS


@routine
def fetch_some(lookahead: Pointer) -> None:
    if address(lookahead) != 0 and lookahead[0] != 0:
        top = lookahead + (lookahead[0] - _FIELDS)
        start, pitch, rows, columns, fetched = top[1], top[2], top[3], top[4], 0
        while fetched < _BYTES_A_FETCH and rows > 0:
            line = start & -CACHE_LINE
            while line < start + columns:
                prefetch(line)
                line += CACHE_LINE
            start, rows, fetched = start + pitch, rows - 1, fetched + columns
        top[1], top[3] = start, rows
        if rows == 0:
            lookahead[0] -= _FIELDS
