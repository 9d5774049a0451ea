"""The mask stream's number at each row's index, as a fraction of 2**64."""

import triton
import triton.language as tl

from keepbit._contract.dropout import PART_BITS
from keepbit._gpu.launch import program_index
from keepbit._gpu.philox import planes_of, read_seed

_PART_BITS = tl.constexpr(PART_BITS)


@triton.jit(do_not_specialize=["first_program", "seed_pointer", "seed"])
def uniform_kernel(
    first_program: tl.int64,
    u: tl.tensor,
    count: tl.tensor,
    seed_pointer: tl.tensor | None,
    seed: tl.uint64,
    BLOCK: tl.constexpr,
) -> None:
    row = program_index(first_program, tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key, lane, call = read_seed(seed_pointer, seed), (row & 31).to(tl.uint32), tl.full((), 0, tl.uint32)
    for part in tl.static_range(2):
        digits = tl.zeros_like(lane)
        for _ in range(_PART_BITS // 4):
            planes = planes_of(key, row >> 5, call)
            for plane in tl.static_range(4):
                digits = digits << 1 | planes[plane] >> lane & 1
            call += 1
        tl.store(
            u + 2 * row + part, digits.to(tl.float32) * 0.5 ** (_PART_BITS * (part + 1)), mask=row < count
        )
