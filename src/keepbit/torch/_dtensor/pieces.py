"""From a `DTensor` to this rank's piece and back, as two steps that are each other's transpose.

PyTorch's `to_local` and `from_local` do the same, but their backward may leave the graph, which silently
drops terms from a second derivative. Compiled code has no second derivatives, and uses them as they are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from keepbit._contract.arrays import Shape
from keepbit.torch._arguments.tensors import memory_order


class Layout(NamedTuple):
    """How the pieces make up a whole, and how their gradients make up its gradient."""

    mesh: DeviceMesh
    shape: Shape
    placements: tuple[Placement, ...]
    of_gradient: tuple[Placement, ...]
    order: Sequence[int] | None = None  # of the whole's axes in memory; None follows the piece

    def transposed(self) -> "Layout":
        return self._replace(placements=self.of_gradient, of_gradient=self.placements, order=None)

    def no_finer_than(self, given: Sequence[Placement]) -> "Layout":
        """This layout, replicated on each mesh axis where it has a `Shard` and `given` has none."""

        def coarser(placements: Sequence[Placement]) -> tuple[Placement, ...]:
            pairs = zip(placements, given, strict=True)
            return tuple(
                Replicate() if own.is_shard() and not other.is_shard() else own for own, other in pairs
            )

        return self._replace(placements=coarser(self.placements), of_gradient=coarser(self.of_gradient))


def _cut(whole: DTensor, layout: Layout) -> Tensor:
    if tuple(whole.placements) != layout.placements:
        whole = whole.redistribute(layout.mesh, layout.placements)
    piece = whole.to_local(grad_placements=layout.of_gradient)
    return piece.new_zeros([0] * whole.ndim) if layout.mesh.get_coordinate() is None else piece


def _join(piece: Tensor, layout: Layout) -> DTensor:
    shape, strides, stride = torch.Size(layout.shape), [0] * piece.ndim, 1
    for axis in reversed(memory_order(piece) if layout.order is None else layout.order):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return DTensor.from_local(
        piece, layout.mesh, layout.placements, run_check=False, shape=shape, stride=tuple(strides)
    )


class _ToPiece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: DTensor, layout: Layout) -> Tensor:
        ctx.layout, ctx.given = layout, whole.placements
        return _cut(whole, layout).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layout = ctx.layout.transposed()
        whole, uncut = to_whole(gradient, layout), layout.no_finer_than(ctx.given)
        # Whatever made the operand may not take a split gradient: an uneven one cannot be unflattened.
        return whole if uncut == layout else to_whole(to_piece(whole, uncut), uncut), None


class _ToWhole(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, piece: Tensor, layout: Layout, saved: Sequence[Tensor], saves_result: bool
    ) -> Tensor:
        ctx.layout, whole = layout, _join(piece.detach(), layout)
        ctx.save_for_backward(*saved, *[whole] * saves_result)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None, None, None]:
        _ = ctx.saved_tensors  # raises if one has been written to
        return to_piece(gradient, ctx.layout.transposed()), None, None, None


def to_piece(whole: DTensor, layout: Layout) -> Tensor:
    """A rank outside the mesh gets an empty piece."""
    return _cut(whole, layout) if torch.compiler.is_compiling() else _ToPiece.apply(whole, layout)


def to_whole(piece: Tensor, layout: Layout, saved: Sequence[Any] = (), saves_result: bool = False) -> DTensor:
    """`saved` and `saves_result` name the wholes whose pieces backward reads.

    A write to a `DTensor` leaves its piece's version as it was, so autograd must watch the wholes.
    """
    if torch.compiler.is_compiling():
        return _join(piece, layout)
    return _ToWhole.apply(
        piece, layout, [tensor for tensor in saved if isinstance(tensor, DTensor)], saves_result
    )
