"""Softmax within segments, and sums and dot products along edges. On CUDA the formulas serve."""

import contextlib
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from keepbit._contract import graph as contract
from keepbit._contract.graph import EdgeOptions, SegmentOptions
from keepbit._formulas import graph as formulas
from keepbit.torch._runtime.autograd import Gradient
from keepbit.torch._runtime.launch import Launcher, Layouts, Named, Results, must_pack, prepare
from keepbit.torch._runtime.namespace import XP
from keepbit.torch._runtime.operator import Operator
from keepbit.torch._runtime.schema import Schema

_EDGES = "Tensor sources, Tensor targets"
_OPTIONS = "SymInt num_targets, float negative_slope"
_BLOCK_ELEMENTS = 2**24  # of the edges' rows that a formula holds at one time


class _OnGraph(Operator):
    def __init__(self) -> None:
        super().__init__()
        self.unbatchable = self.tensors

    def batched(self, options: Any, size: int) -> Any:
        raise NotImplementedError("vmap runs these one example at a time")

    def prepare(self, options: Any, device: torch.device, layouts: Layouts) -> Launcher:
        if device.type == "cpu":
            # A softmax writes over the copy of an operand that is not contiguous, so that costs no memory.
            in_place = "index" in layouts and must_pack(layouts[self.tensors[0]])
            with contextlib.suppress(NotImplementedError):  # from the GPU back end, in Triton's interpreter
                return prepare(self.kernel, options, device, layouts, in_place)
        return partial(self._by_formula, options)

    @torch.no_grad()
    def _by_formula(self, options: Any, *given: Tensor | None) -> Results:
        named = {name: each for name, each in zip(self.operands, given, strict=True) if each is not None}
        # A formula may give a view, and autograd forbids later writes to one made in here.
        return (self.without_kernel(options, named).contiguous().detach(),)

    def without_kernel(self, options: Any, operands: Named) -> Tensor:
        return self.formula(options, **operands)["out"]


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


def _blocks(operands: Named) -> Iterator[Named]:
    """The operands for a run of edges at a time. There is always one run."""
    _, heads, channels = operands["values"].shape
    size = max(_BLOCK_ELEMENTS // max(heads * channels, 1), 1)
    for first in range(0, max(len(operands["sources"]), 1), size):
        by_edge = operands.keys() & {"weights", "sources", "targets"}
        yield operands | {name: operands[name][first : first + size] for name in by_edge}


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

    def without_kernel(self, options: EdgeOptions, operands: Named) -> Tensor:
        sums = (formulas.edge_sum(XP, options, **block) for block in _blocks(operands))
        return sum(sums, next(sums)).to(operands["values"].dtype)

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

    def without_kernel(self, options: EdgeOptions, operands: Named) -> Tensor:
        return torch.cat([formulas.edge_dot(XP, options, **block) for block in _blocks(operands)])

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
