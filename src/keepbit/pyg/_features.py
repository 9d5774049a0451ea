"""Edge features, whose projection by `lin_edge` is folded into other products."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import Linear

from keepbit._contract.arrays import FLOATS
from keepbit.pyg._edges import Edges, is_plain
from keepbit.torch._arguments.tensors import autocast_type, without_autocast
from keepbit.torch._patching.roles import stock_class
from keepbit.torch._private.modules import any_is_hooked
from keepbit.torch._runtime.namespace import XP

_FORWARDS = {kind: kind.forward for kind in (Linear, nn.Linear)}  # before anything could replace them
_NARROW = 48  # Up to this width, one block-diagonal product is faster than one product for each head.


class Features(NamedTuple):
    rows: Tensor  # (E, D)
    weight: Tensor  # (H, C, D)

    def dot(self, att: Tensor) -> Tensor:
        """Each edge's `att . projection`, in the compute type."""
        dtype = XP.compute_type(att)
        with without_autocast(att):
            return F.linear(self.rows.to(dtype), (self.weight.to(dtype) * att[0, ..., None]).sum(1))


class KeysAndValues:
    """The projection as a further key and value of each edge. The weight is applied at the targets."""

    def __init__(self, features: Features, edges: Edges, dtype: torch.dtype) -> None:
        rows, weight = (each.to(dtype) for each in features)
        heads, channels, width = weight.shape
        self.edges, self.weight = edges.from_own_rows(), None
        if width > 2 * channels:  # Their gradient is made for each head, and would dwarf the projection.
            self.rows = F.linear(rows, weight.flatten(0, 1)).unflatten(1, (heads, channels))
        else:
            self.rows, self.weight = rows[:, None].expand(-1, heads, -1), weight

    def dot(self, query: Tensor) -> Tensor:
        return self.edges.dot(self.rows, query if self.weight is None else _by_head(query, self.weight))

    def sum(self, weights: Tensor) -> Tensor:
        sums = self.edges.sum(weights, self.rows)
        return sums if self.weight is None else _by_head(sums, self.weight.mT)


def _by_head(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each head's rows times its own matrix."""
    heads, inner, outer = matrices.shape
    if heads * min(inner, outer) > _NARROW:
        return torch.einsum("nhi,hio->nho", rows, matrices).contiguous()
    one_head = torch.eye(heads, dtype=matrices.dtype, device=matrices.device)[:, None, :, None]
    diagonal = (one_head * matrices[:, :, None]).reshape(heads * inner, heads * outer)
    return (rows.flatten(1) @ diagonal).unflatten(1, (heads, outer))


def _is_bare_product(lin_edge: Any) -> bool:
    """Whether to call it would do no more than multiply by its weight."""
    kind = stock_class(lin_edge)
    return (
        kind in _FORWARDS
        and kind.forward is _FORWARDS[kind]
        and not any_is_hooked([lin_edge])  # as a lazy one is, until its first call
        and lin_edge.bias is None
        and is_plain(lin_edge.weight, FLOATS)
    )


def read_features(layer: Any, rows: Any, edges: Edges) -> Features | str:
    """The features, or why the call is left to PyG."""
    if layer.lin_edge is None or rows is None:
        return "there are edge features without edge_dim, or the reverse"
    if not _is_bare_product(layer.lin_edge):
        return "lin_edge is hooked, lazy, or no plain linear layer"
    weight, row = layer.lin_edge.weight, (layer.heads, layer.out_channels)
    if not (
        is_plain(rows, FLOATS)
        and rows.device == weight.device == edges.sources.device
        and autocast_type(rows) == autocast_type(weight)
        and rows.shape[:-1] == edges.sources.shape
        and weight.shape == (row[0] * row[1], rows.shape[-1])
    ):
        return "the edge features do not fit lin_edge and the edges"
    return Features(rows, weight.unflatten(0, row))
