"""The three layers. Each replaces the steps along the edges that PyG's `forward` calls."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptTensor, Size
from torch_geometric.utils import add_self_loops, remove_self_loops

from keepbit._contract.arrays import FLOATS, INTEGERS
from keepbit.pyg._fusing import Fusing, is_plain
from keepbit.torch import dropout


class _TwoSteps(Fusing):
    """A layer that first finds each edge's weights, and then sums."""

    def propagate(self: Any, edge_index: Any, size: Any = None, **operands: Any) -> Tensor:
        x: Any = operands.get("x")
        alpha: Any = operands.get("alpha")
        edges = self.edges_for(edge_index, size, x, rank=3)
        if edges is None or not is_plain(alpha, FLOATS) or alpha.shape != (*edges.sources.shape, self.heads):
            return self.unfused("propagate", edge_index, size, operands)
        return edges.sum(alpha, x[0]).to(torch.promote_types(alpha.dtype, x[0].dtype))


class GATConv(_TwoSteps, pyg.GATConv):
    """PyG's `GATConv`, with the same arguments and state, which never makes a message for each edge."""

    __module__ = "keepbit.pyg"  # pickles name the public path
    stock_layer = pyg.GATConv

    def forward(
        self,
        x: Any,
        edge_index: Adj,
        edge_attr: OptTensor = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """As in PyG.

        The commonest call gets each node's two terms from one product, in a fraction of the time.
        """
        is_common = (
            edge_attr is None and size is None and not return_attention_weights and self.lin is not None
        )
        if not (is_common and is_plain(x, FLOATS) and x.ndim == 2 and is_plain(edge_index, INTEGERS)):
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)
        projected = self.lin(x)
        one_head = torch.eye(self.heads, dtype=self.att_src.dtype, device=x.device)
        att = torch.cat([one_head[..., None] * each for each in (self.att_src, self.att_dst)]).flatten(1)
        terms = F.linear(projected, att).to(att.dtype).chunk(2, -1)  # autocast leaves PyG's in this type
        values = projected.unflatten(-1, (self.heads, -1))
        if self.add_self_loops:
            edge_index, _ = add_self_loops(remove_self_loops(edge_index)[0], num_nodes=x.shape[0])
        weights = self.edge_updater(edge_index, alpha=terms, edge_attr=None)
        sums = self.propagate(edge_index, x=(values, values), alpha=weights)
        out = sums.flatten(1) if self.concat else sums.mean(1)
        if self.res is not None:
            out = out + self.res(x)
        return out if self.bias is None else out + self.bias

    def edge_updater(self, edge_index: Any, size: Any = None, **operands: Any) -> Tensor:
        """Each edge's weights, after dropout."""
        if (edges := self.edges_for(edge_index, size, operands.get("alpha"), rank=2)) is None:
            return self.unfused("edge_updater", edge_index, size, operands)
        (by_source, by_target), edge_attr = operands["alpha"], operands.get("edge_attr")
        if by_target is None:
            by_target = by_source.new_zeros(edges.num_targets, self.heads)
        terms = by_source[..., None], by_target[..., None], by_source.new_ones(self.heads, 1)
        if edge_attr is None or self.lin_edge is None:
            scores = edges.dot(*terms, self.negative_slope)
        else:
            features = self.lin_edge(edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr)
            features = features.reshape(-1, self.heads, self.out_channels)
            own_terms = torch.linalg.vecdot(features, self.att_edge.to(features.dtype))
            scores = F.leaky_relu(edges.dot(*terms) + own_terms, self.negative_slope)
        return dropout(edges.softmax(scores, by_source), self.dropout, self.training).to(by_source.dtype)


class GATv2Conv(_TwoSteps, pyg.GATv2Conv):
    """PyG's `GATv2Conv`, with the same arguments and state. Only edge features need a row for each edge."""

    __module__ = "keepbit.pyg"
    stock_layer = pyg.GATv2Conv

    def edge_updater(self, edge_index: Any, size: Any = None, **operands: Any) -> Tensor:
        """Each edge's weights, after dropout."""
        edges = self.edges_for(edge_index, size, operands.get("x"), rank=3)
        if edges is None or operands["x"][1] is None or operands.get("edge_attr") is not None:
            return self.unfused("edge_updater", edge_index, size, operands)
        by_source, by_target = operands["x"]
        scores = edges.dot(by_source, by_target, self.att[0], self.negative_slope)
        return dropout(edges.softmax(scores, by_source), self.dropout, self.training).to(self.att.dtype)


class TransformerConv(Fusing, pyg.TransformerConv):
    """PyG's `TransformerConv`, with the same arguments and state.

    Only edge features need a row for each edge.
    """

    __module__ = "keepbit.pyg"
    stock_layer = pyg.TransformerConv

    def propagate(self, edge_index: Any, size: Any = None, **operands: Any) -> Tensor:
        """Each target's attention over its sources."""
        query, key, value = (cast(Tensor, operands.get(name)) for name in ("query", "key", "value"))
        has_features = self.lin_edge is not None or operands.get("edge_attr") is not None
        edges = (
            None if has_features or query is None else self.edges_for(edge_index, size, (key, query), rank=3)
        )
        if edges is None or not is_plain(value, FLOATS) or value.shape != key.shape:
            return self.unfused("propagate", edge_index, size, operands)
        weights = edges.softmax(edges.dot(key, query) * self.out_channels**-0.5, value)
        self._alpha = weights.to(value.dtype)  # `forward` returns these, from before dropout
        return edges.sum(dropout(weights, self.dropout, self.training), value)
