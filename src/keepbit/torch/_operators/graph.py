"""Softmax within segments, and sums and dot products along edges."""

from collections.abc import Collection
from typing import Any

import torch

from keepbit._contract import graph as contract
from keepbit._contract.graph import EdgeOptions, SegmentOptions
from keepbit._formulas import graph as formulas
from keepbit.torch._runtime.autograd import Gradient
from keepbit.torch._runtime.launch import Launcher, Layouts, Named, must_pack, prepare
from keepbit.torch._runtime.namespace import XP
from keepbit.torch._runtime.operator import Operator
from keepbit.torch._runtime.schema import Schema

_EDGES = "Tensor sources, Tensor targets"
_OPTIONS = "SymInt num_targets, float negative_slope"


class _OnGraph(Operator):
    def __init__(self) -> None:
        super().__init__()
        self.unbatchable = self.tensors

    def batched(self, options: Any, size: int) -> Any:
        raise NotImplementedError("vmap runs these one example at a time")

    def prepare(self, options: Any, device: torch.device, layouts: Layouts) -> Launcher:
        # A softmax writes over the copy of an operand that is not contiguous, so that costs no memory.
        in_place = "index" in layouts and must_pack(layouts[self.tensors[0]])
        return prepare(self.kernel, options, device, layouts, in_place)


class SegmentSoftmax(_OnGraph):
    kernel = contract.SEGMENT_SOFTMAX
    schemas = (Schema("segment_softmax(Tensor x, Tensor index, SymInt segments) -> Tensor", SegmentOptions),)

    def formula(self, options: SegmentOptions, **operands: Any) -> Named:
        return {"out": formulas.segment_softmax(XP, options, **operands)}

    def saves(self, options: SegmentOptions, needs: Collection[str]) -> tuple[Any, tuple[str, ...]]:
        return options, ("out", "index")

    def gradient(self, options: SegmentOptions, needs: Collection[str]) -> Gradient:
        return Gradient(SEGMENT_SOFTMAX_BACKWARD, options, ("dy",), {"x": "out"}, {"out": "y"})

    def jvp(self, options: SegmentOptions, operands: Named, results: Named, tangents: Named) -> Named:
        # The Jacobian is symmetric.
        return {
            "out": formulas.segment_softmax_backward(
                XP, options, tangents["x"], results["out"], operands["index"]
            )
        }


class SegmentSoftmaxBackward(_OnGraph):
    kernel = contract.SEGMENT_SOFTMAX_BACKWARD
    schemas = (
        Schema(
            "segment_softmax_backward(Tensor dy, Tensor y, Tensor index, SymInt segments) -> Tensor",
            SegmentOptions,
        ),
    )

    def formula(self, options: SegmentOptions, **operands: Any) -> Named:
        return {"out": formulas.segment_softmax_backward(XP, options, **operands)}


def _forwards(options: EdgeOptions, saved: Named) -> tuple[EdgeOptions, Named]:
    return options, {"sources": saved["sources"], "targets": saved["targets"]}


def _backwards(options: EdgeOptions, saved: Named) -> tuple[EdgeOptions, Named]:
    """The same edges, from target to source."""
    edges = {"sources": saved["targets"], "targets": saved["sources"]}
    return options._replace(num_targets=saved["values"].shape[0]), edges


class EdgeSum(_OnGraph):
    kernel = contract.EDGE_SUM
    schemas = (
        Schema(
            f"edge_sum(Tensor values, Tensor weights, {_EDGES}, Tensor? queries, {_OPTIONS}) -> Tensor",
            EdgeOptions,
        ),
    )

    def formula(self, options: EdgeOptions, **operands: Any) -> Named:
        return {"out": formulas.edge_sum(XP, options, **operands).to(operands["values"].dtype)}

    def backward(self, options: EdgeOptions, needs: Collection[str], saved: Named, grads: Named) -> Named:
        if "queries" in saved:
            return super().backward(options, needs, saved, grads)
        dy, found = grads["out"].contiguous(), {}
        if "values" in needs:
            flipped, edges = _backwards(options, saved)
            (found["values"],) = self(flipped, values=dy, weights=saved["weights"], **edges)
        if "weights" in needs:
            (found["weights"],) = EDGE_DOT(
                options, values=saved["values"], queries=dy, **_forwards(options, saved)[1]
            )
        return found


class EdgeDot(_OnGraph):
    kernel = contract.EDGE_DOT
    schemas = (
        Schema(
            f"edge_dot(Tensor values, Tensor queries, {_EDGES}, Tensor? att, {_OPTIONS}) -> Tensor",
            EdgeOptions,
        ),
    )

    def formula(self, options: EdgeOptions, **operands: Any) -> Named:
        return {"out": formulas.edge_dot(XP, options, **operands)}

    def backward(self, options: EdgeOptions, needs: Collection[str], saved: Named, grads: Named) -> Named:
        weights, att, found = grads["out"].contiguous(), saved.get("att"), {}
        for name, other, direction in (("queries", "values", _forwards), ("values", "queries", _backwards)):
            if name not in needs and "att" not in needs:
                continue
            own_options, edges = direction(options, saved)
            own = None if att is None else saved[name]
            (sums,) = EDGE_SUM(own_options, values=saved[other], weights=weights, queries=own, **edges)
            found[name] = sums if att is None else sums * att
            if "att" in needs:  # Leaky ReLU is its input times its slope, and that input has two terms.
                found["att"] = found.get("att", 0) + (sums * own).sum(0)
        return found


SEGMENT_SOFTMAX = SegmentSoftmax()
SEGMENT_SOFTMAX_BACKWARD = SegmentSoftmaxBackward()
EDGE_SUM = EdgeSum()
EDGE_DOT = EdgeDot()
