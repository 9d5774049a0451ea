"""This rank's share of one call on `DTensor`s: its pieces, its box of the mask and its seed."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from keepbit._contract.arrays import Shape
from keepbit._contract.dropout import MaskBox
from keepbit.torch._arguments.seeds import draw_seed
from keepbit.torch._arguments.tensors import memory_order
from keepbit.torch._dtensor.cuts import Operand, agreed_cuts
from keepbit.torch._dtensor.pieces import Layout, to_piece, to_whole
from keepbit.torch._private.collectives import broadcast


def _view(whole: Tensor, box: Sequence[tuple[int, int]]) -> Tensor:
    return whole[tuple(slice(start, start + size) for start, size in box)]


def _in_memory_order(tensor: Tensor, order: list[int]) -> Tensor:
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return permuted.contiguous().permute([order.index(axis) for axis in range(tensor.ndim)])


@torch.compiler.assume_constant_result
def _first_in_group(mesh: Any, mesh_axis: int) -> int:
    """The first rank along a mesh axis, as its group counts: a group sorts its ranks, and a mesh need not."""
    first = [0 if axis == mesh_axis else at for axis, at in enumerate(mesh.get_coordinate())]
    rank = int(mesh.mesh[tuple(first)])
    return torch.distributed.get_group_rank(mesh.get_group(mesh_axis), rank)


class Split:
    def __init__(self, frame: Shape, operands: Sequence[Operand], whole: dict[int, str]) -> None:
        """`operands` and `whole` are `agreed_cuts`'s."""
        self.frame, self.mesh = frame, operands[0].tensor.device_mesh
        self.cuts = agreed_cuts(operands, whole)
        self.coordinate = self.mesh.get_coordinate()  # None on a rank outside the mesh
        pieces = [self.piece(size, axis, self.coordinate) for axis, size in enumerate(frame)]
        self.start, self.shape = tuple(start for start, _ in pieces), tuple(size for _, size in pieces)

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

    def is_first_along(self, axis: int) -> bool:
        """Whether this rank comes first on every mesh axis that cuts the frame's `axis`."""
        return self.coordinate is None or all(
            at == 0 for at, cut in zip(self.coordinate, self.cuts, strict=True) if cut == axis
        )

    def _layout(self, shape: Shape, axes: Sequence[int], uncut: tuple[Placement, Placement]) -> Layout:
        """`uncut` places a tensor, and its gradient, on a mesh axis that cuts none of its own axes."""
        pairs: list[tuple[Placement, Placement]] = []
        for cut in self.cuts:
            if cut is None:
                pairs.append((Replicate(), Replicate()))
            elif cut in axes and not self._broadcasts(shape[axes.index(cut)], cut):
                pairs.append((Shard(axes.index(cut)), Shard(axes.index(cut))))
            else:
                pairs.append(uncut)
        return Layout(self.mesh, shape, tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs))

    def _broadcasts(self, size: int, axis: int) -> bool:
        return size == 1 and self.frame[axis] != 1

    def _span(self, size: int, axis: int) -> tuple[int, int]:
        """The start and size of this rank's part of an operand's axis."""
        if self.coordinate is not None and self._broadcasts(size, axis):
            return 0, 1
        return self.piece(size, axis, self.coordinate)

    def _cut_out(self, tensor: Tensor, axes: Sequence[int], box: Sequence[tuple[int, int]]) -> Tensor:
        shape, replicated = tuple(tensor.shape), (Replicate(),) * self.mesh.ndim
        # A view where no gradient is needed: `redistribute` copies, which expands a broadcast mask.
        if not isinstance(tensor, DTensor):
            if self.coordinate is None or not tensor.requires_grad:
                return _view(tensor, box)
            tensor = to_whole(tensor, Layout(self.mesh, shape, replicated, replicated))
        elif self.coordinate is not None and not tensor.requires_grad and tensor.placements == replicated:
            return _view(tensor.to_local(), box)
        # Where it is broadcast along a cut, each rank finds only a part of its gradient.
        return to_piece(tensor, self._layout(shape, axes, uncut=(Replicate(), Partial())))

    def local(self, operand: Operand) -> Any:
        """This rank's piece."""
        name, tensor, axes = operand
        if tensor is None:
            return None
        box = [self._span(size, axis) for size, axis in zip(tensor.shape, axes, strict=True)]
        piece, expected = self._cut_out(tensor, axes, box), tuple(size for _, size in box)
        if tuple(piece.shape) != expected:  # `from_local` takes any piece, and the kernels trust the box
            raise ValueError(
                f"{name} has a local piece of shape {tuple(piece.shape)}, but {tensor.placements} gives this "
                f"rank {expected} of {tuple(tensor.shape)}; cut the whole as torch.chunk does"
            )
        return piece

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
                seed = broadcast(seed, _first_in_group(self.mesh, mesh_axis), self.mesh, mesh_axis)
        return seed

    def join(
        self,
        piece: Tensor,
        axes: Sequence[int],
        like: Tensor | None,
        saved: Sequence[Any] = (),
        saves_result: bool = False,
    ) -> Tensor:
        """The result along the frame's `axes`, in `like`'s memory order. A cut along none is a sum.

        `saved` and `saves_result` are `to_whole`'s.
        """
        order = list(range(len(axes))) if like is None else memory_order(like)
        piece = _in_memory_order(piece, order)  # a collective may have given `like`'s piece another
        layout = self._layout(tuple(self.frame[axis] for axis in axes), axes, uncut=(Partial(), Replicate()))
        return to_whole(piece, layout._replace(order=order), saved, saves_result)
