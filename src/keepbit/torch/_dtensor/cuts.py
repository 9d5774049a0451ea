"""Where a call's placements cut it, and the errors for those that would need data gathered.

A call has a frame: the axes that its operands are laid along. Each mesh axis cuts at most one of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.distributed.tensor import DTensor, Shard


class Operand(NamedTuple):
    name: str
    tensor: Any  # a DTensor, a plain tensor that every rank has whole, or None
    axes: Sequence[int]  # the frame's axis for each of its own


def _cut_axis(operand: Operand, mesh_axis: int) -> int | None:
    if not isinstance(operand.tensor, DTensor):
        return None
    placement = operand.tensor.placements[mesh_axis]
    if isinstance(placement, Shard):  # a strided shard is no subclass
        return operand.axes[placement.dim]
    if placement.is_replicate() or placement.is_partial():
        return None
    raise ValueError(
        f"{operand.name} has the placement {placement!r}, whose pieces are not boxes of the whole; "
        "redistribute it to Shard or Replicate first"
    )


def _agreed_cut(operands: Sequence[Operand], mesh_axis: int, whole: dict[int, str]) -> int | None:
    cut, cutter = None, operands[0]
    for operand in operands:
        axis = _cut_axis(operand, mesh_axis)
        if axis is None:
            continue
        placed = f"{operand.name} has the placements {operand.tensor.placements}"
        if axis in whole:
            raise ValueError(f"{placed}, which split {whole[axis]}; redistribute it to keep that whole")
        if cut is not None and axis != cut:
            raise ValueError(
                f"{placed}, and {cutter.name} has {cutter.tensor.placements}, so their pieces do not "
                "meet; redistribute one, so that both are split alike or one is replicated"
            )
        cut, cutter = axis, operand
    return cut


def _check_nesting(operand: Operand, cuts: Sequence[int | None]) -> None:
    """Where mesh axes cut one axis, each cuts the pieces of the one before."""
    own = [_cut_axis(operand, mesh_axis) for mesh_axis in range(len(cuts))]
    for outer, cut in enumerate(cuts):
        if cut is not None and own[outer] is None and cut in own[outer + 1 :]:
            raise ValueError(
                f"{operand.name} has the placements {operand.tensor.placements}, but another operand "
                f"splits that axis on mesh axis {outer} first, so their pieces do not meet; "
                "redistribute one, so that both are split alike"
            )


def agreed_cuts(operands: Sequence[Operand], whole: dict[int, str]) -> list[int | None]:
    """The frame's axis that each mesh axis cuts, if any.

    The first operand is a `DTensor`. `whole` names the frame's axes that must not be cut.
    """
    mesh = operands[0].tensor.device_mesh
    for operand in operands:
        if isinstance(operand.tensor, DTensor) and operand.tensor.device_mesh != mesh:
            raise ValueError(
                f"{operand.name} is on {operand.tensor.device_mesh}, but {operands[0].name} is on "
                f"{mesh}; they must be on one mesh"
            )
    cuts = [_agreed_cut(operands, mesh_axis, whole) for mesh_axis in range(mesh.ndim)]
    for operand in operands:
        _check_nesting(operand, cuts)
    return cuts
