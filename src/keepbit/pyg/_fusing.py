"""What the three layers share: deciding whether a call can be fused, and the steps along its edges."""

import functools
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import SumAggregation

from keepbit._contract.arrays import FLOATS, INTEGERS
from keepbit._contract.graph import EdgeOptions
from keepbit.torch._graph_attention import edge_weights
from keepbit.torch._indices import checked
from keepbit.torch._namespace import XP
from keepbit.torch._operators.graph import EDGE_DOT, EDGE_SUM
from keepbit.torch._tensors import is_dtensor, type_name, uncovered

_STEPS = ("edge_update", "message", "aggregate", "update")
_PAIRS = ("x", "alpha")  # the operands that the layers give as (sources', targets')
_HOOKS = tuple(
    f"_{step}_forward_{when}hooks"
    for step in ("edge_update", "propagate", "message", "aggregate")
    for when in ("pre_", "")
)


class Edges(NamedTuple):
    """Checked edges. A message goes from source to target, whatever the layer's `flow`."""

    sources: Tensor
    targets: Tensor
    num_targets: int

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
        return edge_weights(scores, values, *self)

    def sum(self, weights: Tensor, values: Tensor) -> Tensor:
        weights, options = weights.to(XP.compute_type(values)), EdgeOptions(self.num_targets)
        return EDGE_SUM(options, values=values, weights=weights, sources=self.sources, targets=self.targets)[
            0
        ]


def is_plain(tensor: Any, dtypes: tuple[str, ...]) -> bool:
    is_tensor = isinstance(tensor, Tensor) and uncovered("x", tensor) is None and not is_dtensor(tensor)
    return is_tensor and type_name(tensor) in dtypes


def _swapped(pair: Any) -> Any:
    """A pair for one set of nodes, in the other order. Anything else stays as it is."""
    is_pair = (
        isinstance(pair, (tuple, list)) and len(pair) == 2 and all(isinstance(each, Tensor) for each in pair)
    )
    return (pair[1], pair[0]) if is_pair and pair[0].shape[0] == pair[1].shape[0] else pair


@functools.cache
def _write_steps(stock: type) -> None:
    """PyG gives a class its `propagate` and `edge_updater` as the first layer is made."""
    with torch.device("meta"):
        stock(1, 1)


class Fusing:
    """Goes before one of PyG's layers, in a class that has its own `propagate` or `edge_updater`."""

    stock_layer: ClassVar[Any]

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """PyG would write over the two steps, from source that it finds by the class's bare name."""
        _write_steps(self.stock_layer)

    def _set_explain(self, explain: bool | None) -> None:
        MessagePassing.explain.fset(self, explain)
        self.remove_stock_propagate()

    explain = MessagePassing.explain.setter(_set_explain)

    def remove_stock_propagate(self) -> None:
        """When an explanation ends, PyG sets its own `propagate` on the layer, which hides the class's."""
        own = getattr(self.__dict__.get("propagate"), "__func__", None)
        if own is not None and own is getattr(self.stock_layer, "_jinja_propagate", None):
            del self.__dict__["propagate"]

    def has_stock_steps(self) -> bool:
        stock = self.stock_layer
        return all(
            getattr(type(self), step) is getattr(stock, step) and step not in self.__dict__ for step in _STEPS
        )

    def unfused(self: Any, name: str, edge_index: Any, size: Any, operands: dict[str, Any]) -> Tensor:
        """Call PyG's `propagate` or `edge_updater`, for a call that cannot be fused."""
        if self.has_stock_steps():
            return getattr(self.stock_layer, name)(self, edge_index, size=size, **operands)
        if self.flow == "target_to_source":
            # The code that PyG writes for a layer takes `x_j` from a pair's first. Its general code, which
            # alone suits any steps, takes it from the second under this flow.
            operands = {key: _swapped(each) if key in _PAIRS else each for key, each in operands.items()}
        return getattr(MessagePassing, name)(self, edge_index, size=size, **operands)

    def is_unobserved(self: Any) -> bool:
        """Whether nothing needs to see each message: no hook, explainer, subclass or other aggregation."""
        return (
            type(self.aggr_module) is SumAggregation
            and not self.explain
            and not any(getattr(self, name) for name in _HOOKS)
            and self.has_stock_steps()
        )

    def edges_for(self: Any, edge_index: Any, size: Any, pair: Any, rank: int) -> Edges | None:
        """None if the call is left to PyG, as one from a subclass's own `forward` may be.

        `pair` has the sources' rows, and the targets' or None. Rows of `rank` 2 have no channels.
        """
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            return None
        by_source, by_target = pair
        if isinstance(edge_index, EdgeIndex):
            edge_index, size = edge_index.as_tensor(), edge_index.sparse_size()
        nodes, size = [by_source] if by_target is None else [by_source, by_target], size or (None, None)
        if not (
            self.is_unobserved()
            and is_plain(edge_index, INTEGERS)
            and edge_index.ndim == 2
            and edge_index.shape[0] == 2
            and all(is_plain(each, FLOATS) and each.device == edge_index.device for each in nodes)
            and all(each.shape[1:] == (self.heads, self.out_channels)[: rank - 1] for each in nodes)
        ):
            return None
        if any(
            count is not None and count != each.shape[0] for count, each in zip(size, nodes, strict=False)
        ):
            return None  # PyG says what is wrong
        count, sources, targets = (
            nodes[-1].shape[0] if size[1] is None else size[1],
            edge_index[0],
            edge_index[1],
        )
        if self.flow == "target_to_source":
            if count != by_source.shape[0]:
                return None
            sources, targets = targets, sources
        return Edges(
            checked("edge_index", sources, by_source.shape[0]), checked("edge_index", targets, count), count
        )
