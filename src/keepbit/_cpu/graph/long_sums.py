"""Kahan's summation, for a hub. Added one by one, its terms would each lose a little to rounding."""

from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.lanes import select
from keepbit._cpu.simd.loops import exact_steps
from keepbit._cpu.simd.values import Pointer, Vector


def sum_and_residue(total: Vector, term: Vector) -> tuple[Vector, Vector]:
    """The residue is what the sum has no room for. It is to be added to the next term."""
    new = total + term
    is_finite = new - new == 0
    return new, select(is_finite, term - (new - total), 0.0)


@traced
def carry(totals: Pointer, terms: Pointer, count: int) -> None:
    """Add `terms` to `totals`, and leave the residues in their place."""
    for step in exact_steps(totals, count):
        total, residue = sum_and_residue(step.load(totals), step.load(terms))
        step.store(totals, total)
        step.store(terms, residue)
