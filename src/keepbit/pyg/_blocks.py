"""GATv2's scores with edge features: `att . leaky_relu(by_source + projection + by_target)`.

No product can be folded through the ReLU. So the rows are made a block of edges at a time, and again in
backward.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.utils.checkpoint import checkpoint

from keepbit.pyg._edges import Edges
from keepbit.pyg._features import Features
from keepbit.torch._arguments.tensors import without_autocast
from keepbit.torch._private.compiler import is_exporting
from keepbit.torch._private.dispatch import is_transformed
from keepbit.torch._runtime.namespace import XP

_BLOCK_ELEMENTS = 2**19
_times_slope = torch.ops.aten.leaky_relu_backward


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [each.to(XP.compute_type(tensors[0])) for each in tensors]


def _blocks(by_source: Tensor, by_target: Tensor, *by_edge: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each costs a pass over the nodes in backward, so it has more edges than there are nodes."""
    nodes = max(len(by_source), len(by_target))
    size = max(2 * nodes, _BLOCK_ELEMENTS // by_source.shape[1:].numel(), 1)
    return zip(*(each.split(size) for each in by_edge), strict=True)


def _rows(by_source: Tensor, weight: Tensor, sources: Tensor, features: Tensor) -> Tensor:
    """Each edge's `by_source + projection`."""
    rows = by_source.flatten(1).index_select(0, sources)
    add_product = torch.addmm if is_transformed() else Tensor.addmm_  # `vmap` may batch the product alone
    return add_product(rows, features, weight.flatten(0, 1).T).unflatten(1, weight.shape[:2])


def _scores(slope: float, sources: Tensor, targets: Tensor, *floats: Tensor) -> Tensor:
    by_source, by_target, att, features, weight = _widened(*floats)
    with without_autocast(by_source):
        rows = _rows(by_source, weight, sources, features)
    return Edges(sources, targets, by_target.shape[0]).from_own_rows().dot(rows, by_target, att, slope)


class _ScoresInBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slope: float, sources: Tensor, targets: Tensor, *floats: Tensor) -> Tensor:
        ctx.save_for_backward(sources, targets, *floats)
        ctx.slope = slope
        by_source, by_target, att, features, weight = _widened(*floats)
        blocks = _blocks(by_source, by_target, sources, targets, features)
        return torch.cat(
            [_scores(slope, *ends, by_source, by_target, att, own, weight) for *ends, own in blocks]
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """It can be differentiated in turn. The rows need not be, since only their signs count."""
        all_sources, all_targets, *floats = ctx.saved_tensors
        by_source, by_target, att, all_features, weight = _widened(*floats)
        # These three are the gradients but for their factor `att`.
        of_source = of_target = of_weight = att.new_zeros(())
        of_features, needs_features = [], ctx.needs_input_grad[-2]
        blocks = _blocks(by_source, by_target, all_sources, all_targets, all_features, grad)
        with without_autocast(by_source):
            for sources, targets, features, dy in blocks:
                with torch.no_grad():
                    rows = _rows(by_source, weight, sources, features)
                    rows += by_target.index_select(0, targets)
                rows = _times_slope(dy.unsqueeze(2).expand_as(rows), rows, ctx.slope, False)
                own, ones = XP.positions(len(rows), rows), att.new_ones(dy.shape)
                of_source = Edges(own, sources, len(by_source)).sum(ones, rows).add_(of_source)
                of_target = Edges(own, targets, len(by_target)).sum(ones, rows).add_(of_target)
                rows = rows.reshape(len(rows), att.numel())  # batched gradients have no `flatten`
                of_weight = (features.T @ rows).add_(of_weight)
                if needs_features:
                    of_features.append(rows @ (weight * att[..., None]).flatten(0, 1))
        of_weight = of_weight.t().reshape(weight.shape)
        # Leaky ReLU is its input times its slope, and that input has three terms.
        of_att = (of_source * by_source).sum(0) + (of_target * by_target).sum(0) + (of_weight * weight).sum(2)
        found = of_source * att, of_target * att, of_att, torch.cat(of_features) if needs_features else None
        return None, None, None, *found, of_weight * att[..., None]


def scores_in_blocks(
    edges: Edges, by_source: Tensor, by_target: Tensor, att: Tensor, slope: float, features: Features
) -> Tensor:
    """A traced program cannot count the blocks, so it has one. `torch.func` and forward mode hold that."""
    floats = by_source, by_target, att, *features
    arguments = slope, edges.sources, edges.targets, *floats
    if is_exporting() or is_transformed():
        return _scores(*arguments)
    if torch.compiler.is_compiling():
        return checkpoint(_scores, *arguments, use_reentrant=False)
    has_tangent = any(unpack_dual(each).tangent is not None for each in floats)
    return (_scores if has_tangent else _ScoresInBlocks.apply)(*arguments)
