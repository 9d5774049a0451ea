"""How one call on `DTensor`s is divided among the ranks of their mesh.

A call has a frame: the axes that its operands are laid along. Each mesh axis cuts at most one of them.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from keepbit._contract.arrays import Shape
from keepbit._contract.dropout import MaskBox
from keepbit.torch._internals import broadcast_from_first
from keepbit.torch._seeds import draw_seed
from keepbit.torch._tensors import memory_order


class Operand(NamedTuple):
    name: str
    tensor: Any  # a DTensor, a plain tensor that every rank has whole, or None
    axes: Sequence[int]  # the frame's axis for each of its own


def _cut_axis(operand: Operand, mesh_axis: int) -> int | None:
    if not isinstance(operand.tensor, DTensor):
        return None
    placement = operand.tensor.placements[mesh_axis]
    if type(placement) is Shard:
        return operand.axes[placement.dim]
    if placement.is_replicate() or placement.is_partial():
        return None
    raise ValueError(
        f"{operand.name} has the placement {placement!r}, whose pieces are not boxes of the whole; "
        "redistribute it to Shard or Replicate first"
    )


class Split:
    def __init__(self, frame: Shape, operands: Sequence[Operand], whole: dict[int, str]) -> None:
        """The first operand is a `DTensor`. `whole` names the frame's axes that must not be cut."""
        self.frame, self.mesh = frame, operands[0].tensor.device_mesh
        for operand in operands:
            if isinstance(operand.tensor, DTensor) and operand.tensor.device_mesh != self.mesh:
                raise ValueError(
                    f"{operand.name} is on {operand.tensor.device_mesh}, but {operands[0].name} is on "
                    f"{self.mesh}; they must be on one mesh"
                )
        self.cuts = [self._agreed_cut(operands, mesh_axis, whole) for mesh_axis in range(self.mesh.ndim)]
        self.coordinate = self.mesh.get_coordinate()  # None on a rank outside the mesh
        pieces = [self.piece(size, axis, self.coordinate) for axis, size in enumerate(frame)]
        self.start, self.shape = tuple(start for start, _ in pieces), tuple(size for _, size in pieces)

    def _agreed_cut(self, operands: Sequence[Operand], mesh_axis: int, whole: dict[int, str]) -> int | None:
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

    def piece(self, size: int, axis: int, coordinate: Sequence[int] | None) -> tuple[int, int]:
        """The start and size of a rank's piece of `size` elements along an axis, as `torch.chunk` cuts."""
        if coordinate is None:
            return 0, 0
        start = 0
        for mesh_axis, cut in enumerate(self.cuts):
            if cut == axis:
                chunk = (size + self.mesh.size(mesh_axis) - 1) // self.mesh.size(mesh_axis)
                skipped = min(chunk * coordinate[mesh_axis], size)
                start, size = start + skipped, min(chunk, size - skipped)
        return start, size

    def cuts_between_groups(self, axis: int, groups: int) -> bool:
        """Whether each rank's piece of `groups` groups goes with just its piece of the axis."""
        members = self.frame[axis] // groups
        ranks = itertools.product(*[range(self.mesh.size(mesh_axis)) for mesh_axis in range(self.mesh.ndim)])
        return all(
            self.piece(self.frame[axis], axis, rank)[1] == members * self.piece(groups, axis, rank)[1]
            for rank in ranks
        )

    def local(self, operand: Operand) -> Any:
        """This rank's piece. Only a `Partial` operand costs communication."""
        tensor = operand.tensor
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        placements: list[Placement] = []
        of_gradient: list[Placement] = []
        for cut in self.cuts:
            own = operand.axes.index(cut) if cut in operand.axes else None
            if cut is not None and own is not None and (tensor.shape[own] != 1 or self.frame[cut] == 1):
                placements.append(Shard(own))
                of_gradient.append(Shard(own))
            else:  # broadcast along the cut, so each rank finds only a part of its gradient
                placements.append(Replicate())
                of_gradient.append(Replicate() if cut is None else Partial())
        if tuple(placements) != tuple(tensor.placements):
            tensor = tensor.redistribute(self.mesh, placements)
        piece = tensor.to_local(grad_placements=of_gradient)
        return piece.view([0] * tensor.ndim) if self.coordinate is None else piece

    def local_box(self, box: MaskBox) -> MaskBox:
        """This rank's box of a mask that lies along the frame's first axes."""
        cut = [size != 1 for size in box.shape]
        return MaskBox(
            tuple(size if is_cut else 1 for size, is_cut in zip(self.shape, cut, strict=False)),
            box.whole,
            tuple(start if is_cut else 0 for start, is_cut in zip(self.start, cut, strict=False)),
        )

    def common_seed(self, device: torch.device) -> Tensor:
        """Every rank draws, so that their generators stay in step, and all use the first rank's draw."""
        seed = draw_seed(device=device)
        for mesh_axis in range(self.mesh.ndim):
            if self.coordinate is not None and self.mesh.size(mesh_axis) > 1:
                seed = broadcast_from_first(seed, self.mesh, mesh_axis)
        return seed

    def join(self, piece: Tensor, axes: Sequence[int], like: Tensor | None) -> Tensor:
        """The result along the frame's `axes`, in `like`'s memory order. A cut along none is a sum."""
        placements = [
            Replicate() if cut is None else Shard(axes.index(cut)) if cut in axes else Partial()
            for cut in self.cuts
        ]
        shape = [self.frame[axis] for axis in axes]
        strides, stride = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if like is None else memory_order(like)):
            strides[axis], stride = stride, stride * max(shape[axis], 1)
        piece = piece.flatten() if self.coordinate is None else piece
        return DTensor.from_local(
            piece, self.mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(strides)
        )
