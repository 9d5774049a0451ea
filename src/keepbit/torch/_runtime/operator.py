"""PyTorch's reading of an operator's definition, and the choice of a route to its kernel.

Plain calls take the eager route. Compile, export, `torch.func`, forward mode, dispatch modes and subclasses
need to see the call, and so get the route through the dispatcher.
"""

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from keepbit._formulas.namespace import Named
from keepbit._operators.definition import Definition, Gradient, Needs
from keepbit.torch._arguments.seeds import resolve_seed
from keepbit.torch._arguments.tensors import without_autocast
from keepbit.torch._private.compiler import exports_plainly
from keepbit.torch._runtime import eager, launch
from keepbit.torch._runtime.autograd import Recorded
from keepbit.torch._runtime.dispatcher import DispatcherRoute
from keepbit.torch._runtime.launch import Launcher, Layouts, Results
from keepbit.torch._runtime.masks import bool_mask, pack_bits
from keepbit.torch._runtime.namespace import OPERATORS, XP
from keepbit.torch._runtime.pull_back import pull_back
from keepbit.torch._runtime.schema import Schema


class Operator:
    """`operator(options, **operands)` gives the kernel's results, with None for those that are not wanted.

    A seed is a tensor, or a signed number as a schema's integers are, or None where nothing is dropped.
    """

    # It saves its operands and its first result, which backward makes again if that was overwritten.
    remakes_results = False
    saves_seed = False  # backward draws the mask again

    def __init__(self, definition: Definition, schema: str, **with_more_results: str) -> None:
        """Each keyword names a flag among the options, and gives the schema of the calls that set it."""
        self.definition, self.saves, self.aligned = definition, definition.saves, definition.aligned
        self.results, self.constant_results = definition.results, definition.constant_results
        self.schemas = [Schema(schema, definition.options_type)] + [
            Schema(text, definition.options_type, **{flag: True}) for flag, text in with_more_results.items()
        ]
        self.tensors = tuple(name for name in self.schemas[0].places if name != "seed")
        self.operands = (*self.tensors, "seed") if "seed" in self.schemas[0].places else self.tensors
        function = Recorded.named(type(definition).__name__)
        self.apply, self.node_type = function.apply, function.node_type()
        self.dispatcher, OPERATORS[definition.name] = DispatcherRoute(self), self

    def formula(self, options: Any, **operands: Any) -> Named:
        """The results from plain PyTorch operators."""
        like, draw = operands[self.tensors[0]], self.definition.draw(options)
        if draw is not None:
            operands["keep"] = bool_mask(draw, like, operands.pop("seed", None))
        with without_autocast(like) if self.definition.has_products else nullcontext():
            results = self.definition.formula(XP, options, **operands)
        if draw and draw.with_bits:
            return results | {"bits": pack_bits(draw, operands["keep"], like)}
        return results

    def gradient(self, options: Any, needs: Needs) -> Gradient | None:
        gradient = self.definition.gradient(options, needs)
        return gradient and gradient._replace(operator=OPERATORS[gradient.operator.name])

    def backward(self, options: Any, needs: Needs, saved: Named, grads: Named) -> Named:
        found = self.definition.backward(XP, options, needs, saved, grads)
        return pull_back(self.formula, options, needs, saved, grads) if found is None else found

    def note_backward(self, node: Any, saved: Named) -> None:
        """Sees each node whose backward is traced."""

    def jvp(self, options: Any, operands: Named, results: Named, tangents: Named) -> Named:
        """The results' tangents. `operands` are still dual, and a tangent may be of another type."""
        primals = {name: unpack_dual(operands[name], level=0).primal for name in tangents}
        tangents = {name: tangents[name].to(primal.dtype) for name, primal in primals.items()}
        if (
            found := self.definition.tangent(XP, options, operands | primals | results, tangents)
        ) is not None:
            return found
        duals = self.formula(options, **operands)
        return {name: _tangent(duals[name]) for name in results if name not in self.constant_results}

    def prepare(self, options: Any, device: torch.device, layouts: Layouts) -> Launcher:
        """It is traced, so what it gives holds sizes only as a `partial`'s arguments."""
        return launch.prepare(self.definition, options, device, layouts)

    def node_results(self, options: Any) -> tuple[str, ...]:
        """Those that the caller asked for. `saves` may add more, such as bits for backward."""
        return self.results[: self.schema_for(options).result_count]

    def schema_for(self, options: Any) -> Schema:
        last = self.schemas[-1]
        return last if all(getattr(options, flag) for flag in last.implied) else self.schemas[0]

    def drawing_rate(self, options: Any) -> float | None:
        """A seed is drawn if this is above 0. It is None for an operator that takes none."""
        return options.p if "seed" in self.operands else None

    def seed(self, seed: Any, like: Tensor, p: float, shard: Any) -> Tensor | int | None:
        """The operand for a public call's `seed=`."""
        return resolve_seed(seed, like, p, shard)

    def needs(self, requiring_grad: Collection[str]) -> frozenset[str]:
        """The operands whose gradients a call must prepare for."""
        return frozenset(requiring_grad if torch.is_grad_enabled() else ())

    # The routes.

    run_if_plain = eager.run_if_plain

    def __call__(self, options: Any, /, **named: Any) -> Results:
        operands = tuple(map(named.get, self.operands))
        if (launcher := eager.launcher_for(self, options, operands)) is not None:
            return self.all_results(launcher(*operands))
        named = {name: value for name, value in named.items() if value is not None}
        return self.by_formula(options, named) if exports_plainly() else self.dispatcher.call(options, named)

    def by_formula(self, options: Any, operands: Named) -> Results:
        return tuple(map(self.formula(options, **operands).get, self.results))

    def all_results(self, results: Results) -> Results:
        """An autograd node leaves out the last results if they are not wanted."""
        return results + (None,) * (len(self.results) - len(results))


def _tangent(dual: Tensor) -> Tensor:
    tangent = unpack_dual(dual, level=0).tangent
    return torch.zeros_like(dual) if tangent is None else tangent
