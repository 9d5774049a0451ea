"""What the three layers share: whether a layer may fuse, and the way back to PyG's own code."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import SumAggregation

from keepbit.pyg._edges import Edges, is_pair, read_edges
from keepbit.torch import dropout
from keepbit.torch._functions.observers import announce, from_innermost, report
from keepbit.torch._patching.roles import stock_class
from keepbit.torch._patching.routing.router import Router
from keepbit.torch._patching.routing.scopes import run_under
from keepbit.torch._private.modules import any_is_hooked

Operands = dict[str, Any]
FusedStep = Callable[[Any, Any, Operands], Tensor | str]  # gives its result, or why the call is left to PyG

_OP = "graph_attention"  # as `coverage` lists a layer
_MANY_WEIGHTS = 2**20
_STEPS = ("edge_update", "message", "aggregate", "update")
_PAIRS = ("x", "alpha")  # the operands that the layers give as (sources', targets')
_STEP_HOOKS = tuple(
    f"_{step}_forward_{when}hooks"
    for step in ("edge_update", "propagate", "message", "aggregate")
    for when in ("pre_", "")
)


def _swapped(pair: Any) -> Any:
    """A pair for one set of nodes, in the other order. Anything else stays as it is."""
    has_both = is_pair(pair) and all(isinstance(each, Tensor) for each in pair)
    return (pair[1], pair[0]) if has_both and pair[0].shape[0] == pair[1].shape[0] else pair


def _is_router_in_the_way(edge_index: Any, heads: int) -> bool:
    """A fused step's dropout is keepbit's anyway, and `patch`'s function mode adds a fifth to a small step.

    A large step keeps the mode, which frees its dropped weights. `mc_dropout`'s mode always stays.
    """
    if torch.compiler.is_compiling() or not (modes := from_innermost()) or type(modes[0]) is not Router:
        return False
    return isinstance(edge_index, Tensor) and edge_index.numel() // 2 * heads < _MANY_WEIGHTS


def needs_general_code(layer: Any) -> bool:
    """Whether PyG would run `MessagePassing.propagate`, and not the one that it writes for each class."""
    return bool(layer.explain) or layer.decomposed_layers != 1


def steps_of(kind: type) -> tuple[Any, ...]:
    return tuple(getattr(kind, step) for step in _STEPS)


@functools.cache
def _write_steps(stock: type) -> None:
    """PyG gives a class its `propagate` and `edge_updater` as the first layer is made."""
    with torch.device("meta"):
        stock(1, 1)


class _Absent:
    """Hides an attribute of a base class."""

    def __get__(self, layer: Any, kind: Any = None) -> Any:
        raise AttributeError


class Fusing:
    """Goes before one of PyG's layers, in a class that has its own `propagate` or `edge_updater`."""

    stock_layer: ClassVar[Any]
    step_that_drops: ClassVar[str]
    stock_steps: ClassVar[tuple[Any, ...]]  # as they were before anything could replace them

    # PyG's explanations would set one of these on the layer, where it hides the class's `propagate`.
    _orig_propagate = _jinja_propagate = _Absent()

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """PyG would write over the two steps, from source that it finds by the class's bare name."""
        _write_steps(self.stock_layer)

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(
            "TorchScript cannot compile keepbit's graph layers; call keepbit.pyg.unpatch(model) first"
        )

    def has_stock_steps(self: Any) -> bool:
        return steps_of(stock_class(self)) == self.stock_steps and not any(
            step in self.__dict__ for step in _STEPS
        )

    def fusion_obstacle(self: Any) -> str:
        """Why no call of this layer can be fused now. It is empty if one may be."""
        if torch.jit.is_tracing():  # it would keep this call's sizes for good
            return "the layer is being traced"
        if needs_general_code(self):
            return "the layer is being explained" if self.explain else "the layer is decomposed"
        if not (self.has_stock_steps() and self.node_dim == 0):
            return "the layer has a step of its own"
        if stock_class(self.aggr_module) is not SumAggregation or "reduce" in self.aggr_module.__dict__:
            return "the aggregation is not the sum"
        if any_is_hooked([self.aggr_module]) or any(getattr(self, name) for name in _STEP_HOOKS):
            return "a hook needs to see the messages"
        return ""

    def edges_for(
        self: Any, edge_index: Any, size: Any, pair: Any, rank: int, features: Any = None
    ) -> Edges | str:
        """The edges, or why this call cannot be fused. Rows of `rank` 2 have no channels."""
        row = (self.heads, self.out_channels)[: rank - 1]
        return self.fusion_obstacle() or read_edges(edge_index, size, features, pair, row, self.flow)

    def dropped(self: Any, weights: Tensor) -> Tensor:
        announce(_OP)
        return dropout(weights, self.dropout, self.training)

    def without_router(self: Any, fused: Callable[..., Any], edge_index: Any, *others: Any) -> Any:
        """Call `fused`, out of `patch`'s function mode if that is in the way."""
        if _is_router_in_the_way(edge_index, self.heads):
            return run_under(None, fused, (edge_index, *others), {})
        return fused(edge_index, *others)

    def take_step(
        self: Any, name: str, fused: FusedStep, edge_index: Any, size: Any, operands: Operands
    ) -> Tensor:
        """`propagate` or `edge_updater`: by `fused` if that can serve the call, and otherwise by PyG."""
        call = edge_index, size, operands
        result = self.without_router(fused, *call)
        if not isinstance(result, str):
            return result
        out = self.unfused(name, *call)
        if name == self.step_that_drops:
            report(self, _OP, self.dropout if self.training else 0.0, "torch", f"not fused: {result}")
        return out

    def unfused(self: Any, name: str, edge_index: Any, size: Any, operands: Operands) -> Tensor:
        """Call PyG's `propagate` or `edge_updater`."""
        if not (name == "propagate" and needs_general_code(self)):
            if self.has_stock_steps():
                return getattr(self.stock_layer, name)(self, edge_index, size=size, **operands)
            if self.flow == "target_to_source":
                # The code that PyG writes for a layer takes `x_j` from a pair's first. Its general code,
                # which alone suits any steps, takes it from the second under this flow.
                operands = {key: _swapped(each) if key in _PAIRS else each for key, each in operands.items()}
        return getattr(MessagePassing, name)(self, edge_index, size=size, **operands)
