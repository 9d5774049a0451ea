"""The three layers. Each replaces the steps along the edges that PyG's `forward` calls."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptTensor, Size
from torch_geometric.utils import add_self_loops, remove_self_loops

from keepbit._contract.arrays import FLOATS, INTEGERS
from keepbit._operators.graph import is_empty
from keepbit.pyg._blocks import scores_in_blocks
from keepbit.pyg._edges import UNCOVERED, Edges, is_plain
from keepbit.pyg._features import Features, KeysAndValues, read_features
from keepbit.pyg._fusing import Fusing, Operands, steps_of
from keepbit.torch._arguments.indices import checked
from keepbit.torch._arguments.tensors import without_autocast
from keepbit.torch._patching.roles import stock_class


class _TwoSteps(Fusing):
    """A layer that first finds each edge's weights, and then sums."""

    step_that_drops = "edge_updater"

    def edge_updater(self: Any, edge_index: Any, size: Any = None, **operands: Any) -> Tensor:
        """Each edge's weights, after dropout."""
        return self.take_step("edge_updater", self._fused_weights, edge_index, size, operands)

    def _fused_sums(self: Any, edge_index: Any, size: Any, operands: Operands) -> Tensor | str:
        if isinstance(edges := self.edges_for(edge_index, size, operands.get("x"), 3), str):
            return edges
        alpha: Any = operands.get("alpha")
        if not (is_plain(alpha, FLOATS) and alpha.shape == (*edges.sources.shape, self.heads)):
            return UNCOVERED
        values = operands["x"][0]
        return edges.sum(alpha, values).to(torch.promote_types(alpha.dtype, values.dtype))

    def propagate(self, edge_index: Any, size: Any = None, **operands: Any) -> Tensor:
        """Each target's weighted sum of its sources' rows."""
        return self.take_step("propagate", self._fused_sums, edge_index, size, operands)


class GATConv(_TwoSteps, pyg.GATConv):
    """PyG's `GATConv`, with the same arguments and state, which holds no message for each edge."""

    __module__ = "keepbit.pyg"  # pickles name the public path
    stock_layer, stock_steps = pyg.GATConv, steps_of(pyg.GATConv)

    def forward(
        self,
        x: Any,
        edge_index: Adj,
        edge_attr: OptTensor = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """As in PyG.

        The commonest call takes both steps at once, and gets each node's two terms from one product.
        """
        is_common = edge_attr is None and size is None and not return_attention_weights
        if not (is_common and self._may_take_both_steps(x, edge_index)):
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)
        residual = None if self.res is None else self.res(x)
        out = self.without_router(self._both_steps, edge_index, self.lin(x))
        if residual is not None:
            out = out + residual
        return out if self.bias is None else out + self.bias

    def _may_take_both_steps(self, x: Any, edge_index: Any) -> bool:
        return (
            self.lin is not None
            and is_plain(x, FLOATS)
            and is_plain(edge_index, INTEGERS)
            and (x.ndim, edge_index.shape[:-1], edge_index.device) == (2, (2,), x.device)
            and not self.fusion_obstacle()
            and all(
                getattr(stock_class(self), step) is getattr(GATConv, step) and step not in self.__dict__
                for step in ("edge_updater", "propagate")
            )
        )

    def _both_steps(self, edge_index: Tensor, rows: Tensor) -> Tensor:
        values, nodes = rows.view(-1, self.heads, self.out_channels), rows.shape[0]
        with without_autocast(values):  # which leaves PyG's products in the parameters' type
            att = torch.stack([self.att_src, self.att_dst])
            dtype = torch.promote_types(values.dtype, att.dtype)
            one_head = torch.eye(self.heads, dtype=dtype, device=values.device)[..., None]
            terms = F.linear(rows.to(dtype), (one_head * att).view(2 * self.heads, -1))
        if self.add_self_loops:
            edge_index, _ = add_self_loops(remove_self_loops(edge_index)[0], num_nodes=nodes)
        first, second = checked("edge_index", edge_index, nodes).unbind()
        edges = (
            Edges(first, second, nodes) if self.flow == "source_to_target" else Edges(second, first, nodes)
        )
        by_source, by_target = terms[..., None].chunk(2, 1)
        weights = self._weights(edges, by_source, by_target, None)
        sums = edges.sum(weights, values).to(torch.promote_types(weights.dtype, values.dtype))
        return sums.flatten(1) if self.concat else sums.mean(1)

    def _fused_weights(self, edge_index: Any, size: Any, operands: Operands) -> Tensor | str:
        edges = self.edges_for(edge_index, size, operands.get("alpha"), 2, operands.get("edge_attr"))
        if isinstance(edges, str):
            return edges
        has_features = (
            edges.features is not None and self.lin_edge is not None and not is_empty(edges.sources)
        )
        features = read_features(self, _with_channels(edges.features), edges) if has_features else None
        if isinstance(features, str):
            return features
        by_source, by_target = operands["alpha"]
        if by_target is None:
            by_target = by_source.new_zeros(edges.num_targets, self.heads)
        return self._weights(edges, by_source[..., None], by_target[..., None], features)

    def _weights(
        self, edges: Edges, by_source: Tensor, by_target: Tensor, features: Features | None
    ) -> Tensor:
        """From each node's two terms, as rows of one channel."""
        terms = by_source, by_target, by_source.new_ones(self.heads, 1)
        if features is None:
            scores = edges.dot(*terms, self.negative_slope)
        else:
            scores = F.leaky_relu(edges.dot(*terms) + features.dot(self.att_edge), self.negative_slope)
        return self.dropped(edges.softmax(scores, by_source)).to(_weight_type(by_source))


class GATv2Conv(_TwoSteps, pyg.GATv2Conv):
    """PyG's `GATv2Conv`, with the same arguments and state, which holds no message for each edge."""

    __module__ = "keepbit.pyg"
    stock_layer, stock_steps = pyg.GATv2Conv, steps_of(pyg.GATv2Conv)

    def _fused_weights(self, edge_index: Any, size: Any, operands: Operands) -> Tensor | str:
        edges = self.edges_for(edge_index, size, operands.get("x"), 3, operands.get("edge_attr"))
        if isinstance(edges, str):
            return edges
        by_source, by_target = operands["x"]
        if by_target is None:
            return UNCOVERED
        features = (
            None if edges.features is None else read_features(self, _with_channels(edges.features), edges)
        )
        if isinstance(features, str):
            return features
        att = self.att
        terms = by_source, by_target, att[0], self.negative_slope
        scores = edges.dot(*terms) if features is None else scores_in_blocks(edges, *terms, features)
        return self.dropped(edges.softmax(scores, by_source)).to(_weight_type(att))


class TransformerConv(Fusing, pyg.TransformerConv):
    """PyG's `TransformerConv`, with the same arguments and state, which holds no message for each edge."""

    __module__ = "keepbit.pyg"
    stock_layer, stock_steps = pyg.TransformerConv, steps_of(pyg.TransformerConv)
    step_that_drops = "propagate"

    def propagate(self, edge_index: Any, size: Any = None, **operands: Any) -> Tensor:
        """Each target's attention over its sources."""
        return self.take_step("propagate", self._fused_sums, edge_index, size, operands)

    def _fused_sums(self, edge_index: Any, size: Any, operands: Any) -> Tensor | str:
        query, key, value = map(operands.get, ("query", "key", "value"))
        edges = self.edges_for(edge_index, size, (key, query), 3, operands.get("edge_attr"))
        if isinstance(edges, str):
            return edges
        if query is None or not is_plain(value, FLOATS) or value.shape != key.shape:
            return UNCOVERED
        of_edges = None
        if self.lin_edge is not None or edges.features is not None:
            if isinstance(features := read_features(self, edges.features, edges), str):
                return features
            of_edges = KeysAndValues(features, edges, key.dtype)
        scores = edges.dot(key, query) if of_edges is None else edges.dot(key, query) + of_edges.dot(query)
        # `forward` returns these weights, from before dropout. The sum must pass through that very tensor.
        weights = self._alpha = edges.softmax(scores * self.out_channels**-0.5, value).to(_weight_type(key))
        dropped = self.dropped(weights)
        sums = (
            edges.sum(dropped, value)
            if of_edges is None
            else edges.sum(dropped, value) + of_edges.sum(dropped)
        )
        return sums.to(torch.promote_types(weights.dtype, value.dtype))


def _with_channels(features: Any) -> Any:
    """The two GAT layers read a vector as one feature for each edge."""
    return features[:, None] if isinstance(features, Tensor) and features.ndim == 1 else features


def _weight_type(scores: Tensor) -> torch.dtype:
    """That of PyG's softmax of such scores. CUDA's autocast, unlike the CPU's, takes `exp` in float32."""
    is_widened = scores.is_cuda and torch.is_autocast_enabled("cuda")
    return torch.promote_types(scores.dtype, torch.float32) if is_widened else scores.dtype
