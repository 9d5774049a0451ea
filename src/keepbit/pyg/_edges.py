"""The fused steps along a call's edges, and which arguments they take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.index import ptr2index
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import is_sparse

from keepbit._contract.arrays import FLOATS, INTEGERS
from keepbit._operators.graph import EdgeOptions
from keepbit.torch._arguments.indices import checked
from keepbit.torch._arguments.tensors import is_dtensor, type_name, uncovered
from keepbit.torch._functions.graphs import EDGE_DOT, EDGE_SUM, edge_weights
from keepbit.torch._runtime.namespace import XP

UNCOVERED = "no kernel covers these arguments"


class Edges(NamedTuple):
    """Checked edges. A message goes from source to target, whatever the layer's `flow`."""

    sources: Tensor
    targets: Tensor
    num_targets: int
    features: Any = None  # as they were given

    def from_own_rows(self) -> "Edges":
        """For data with a row for each edge: each edge is its own source."""
        return self._replace(sources=XP.positions(self.targets.shape[0], self.targets))

    def dot(
        self, by_source: Tensor, by_target: Tensor, att: Tensor | None = None, slope: float = 1.0
    ) -> Tensor:
        """Each edge's `by_target . by_source`, or else `att . leaky_relu(by_target + by_source)`."""
        queries, att = by_target.to(by_source.dtype), None if att is None else att.to(by_source.dtype)
        options = EdgeOptions(self.num_targets, float(slope))
        return EDGE_DOT(
            options, values=by_source, queries=queries, sources=self.sources, targets=self.targets, att=att
        )[0]

    def softmax(self, scores: Tensor, values: Tensor) -> Tensor:
        return edge_weights(scores, values, self.sources, self.targets, self.num_targets)

    def sum(self, weights: Tensor, values: Tensor) -> Tensor:
        weights, options = weights.to(XP.compute_type(values)), EdgeOptions(self.num_targets)
        (out,) = EDGE_SUM(options, values=values, weights=weights, sources=self.sources, targets=self.targets)
        return out


def is_plain(tensor: Any, dtypes: tuple[str, ...]) -> bool:
    is_tensor = isinstance(tensor, Tensor) and uncovered("x", tensor) is None and not is_dtensor(tensor)
    return is_tensor and type_name(tensor) in dtypes


def is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2


def _entries(matrix: Any) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The rows, columns and values, in the order in which they are stored. PyG refuses other layouts."""
    if isinstance(matrix, SparseTensor):
        return matrix.coo()
    if matrix.layout not in (torch.sparse_coo, torch.sparse_csr) or matrix.ndim != 2 + matrix.dense_dim():
        return None
    if matrix.layout == torch.sparse_coo:
        return (*matrix.indices(), matrix.values())
    columns = matrix.col_indices()
    return ptr2index(matrix.crow_indices(), output_size=columns.numel()), columns, matrix.values()


def read_edges(
    edge_index: Any, size: Any, features: Any, pair: Any, row: tuple[int, ...], flow: str
) -> Edges | str:
    """The edges, or why the call is left to PyG, as one from a subclass's own `forward` may be.

    `pair` has the sources' rows, and the targets' or None. Each must have the shape `row`.
    """
    if isinstance(edge_index, EdgeIndex):
        edge_index, size = edge_index.as_tensor(), edge_index.sparse_size()
    if is_plain(edge_index, INTEGERS) and edge_index.ndim == 2 and edge_index.shape[0] == 2:
        sources, targets = edge_index[0], edge_index[1]
    elif is_sparse(edge_index) and flow == "source_to_target" and (entries := _entries(edge_index)):
        (targets, sources, values), size = entries, (edge_index.size(1), edge_index.size(0))
        if features is None and values is not None and values.ndim > 1:
            features = values
    else:
        return UNCOVERED
    if not is_pair(pair):
        return UNCOVERED
    nodes, size = pair[:1] if pair[1] is None else pair, size or (None, None)
    for rows, count in zip(nodes, size, strict=False):
        if not (is_plain(rows, FLOATS) and rows.device == sources.device and rows.shape[1:] == row):
            return UNCOVERED
        if count is not None and count != rows.shape[0]:
            return UNCOVERED  # PyG says what is wrong
    num_sources, num_targets = nodes[0].shape[0], nodes[-1].shape[0] if size[1] is None else size[1]
    if flow == "target_to_source":
        if num_targets != num_sources:
            return "a bipartite graph flows from target to source"
        sources, targets = targets, sources
    sources, targets = (
        checked("edge_index", sources, num_sources),
        checked("edge_index", targets, num_targets),
    )
    return Edges(sources, targets, num_targets, features)
