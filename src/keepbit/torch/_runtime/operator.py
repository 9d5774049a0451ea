"""One description of an operator, and the choice of a route to its kernel.

Plain calls take the eager route. Compile, export, `torch.func`, forward mode, dispatch modes and subclasses
need to see the call, and so get the route through the dispatcher.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from keepbit._contract.kernel import Kernel
from keepbit.torch._arguments.seeds import resolve_seed
from keepbit.torch._private.compiler import exports_plainly
from keepbit.torch._runtime import eager, launch
from keepbit.torch._runtime.autograd import Gradient, Recorded
from keepbit.torch._runtime.dispatcher import DispatcherRoute
from keepbit.torch._runtime.launch import Launcher, Layouts, Named, Results
from keepbit.torch._runtime.plain import pull_back
from keepbit.torch._runtime.schema import Schema


class Operator(ABC):
    """`operator(options, **operands)` gives the kernel's results, with None for those that are not wanted.

    A seed is a tensor, or a signed number as a schema's integers are, or None where nothing is dropped.
    """

    kernel: Kernel
    schemas: tuple[Schema, ...]
    constant_results: tuple[str, ...] = ()  # those that have no derivative
    # Under `vmap`: operands that the kernel cannot take with a batch axis, and results that get none.
    unbatchable: tuple[str, ...] = ("seed",)
    unbatched_results: tuple[str, ...] = ()
    # It saves its operands and its first result, which backward makes again if that was overwritten.
    remakes_results = False
    has_products = False  # then its `flops(options, operands)` counts them for `FlopCounterMode`
    saves_seed = False  # backward draws the mask again

    def __init__(self) -> None:
        self.tensors = tuple(name for name in self.schemas[0].places if name != "seed")
        self.operands = (*self.tensors, "seed") if "seed" in self.kernel.operands else self.tensors
        function = Recorded.named(type(self).__name__)
        self.apply, self.node_type = function.apply, function.node_type()
        self.dispatcher = DispatcherRoute(self)

    # What an operator says of itself.

    @abstractmethod
    def formula(self, options: Any, **operands: Any) -> Named:
        """The results from plain PyTorch operators."""

    @abstractmethod
    def batched(self, options: Any, size: int) -> Any:
        """The options for data with a new leading axis, all along which the mask is the same."""

    def saves(self, options: Any, needs: Collection[str]) -> tuple[Any, tuple[str, ...]]:
        """For the gradients of `needs`: the options to run with, and the operands and results to keep."""
        return options, self.operands

    def gradient(self, options: Any, needs: Collection[str]) -> Gradient | None:
        """Backward, where it is one call of an operator."""
        return None

    def backward(self, options: Any, needs: Collection[str], saved: Named, grads: Named) -> Named:
        """The operands' gradients. Autograd sums and casts each to its operand's shape and type."""
        if (gradient := self.gradient(options, needs)) is not None:
            return gradient.run(saved, [grads.get(name) for name in self.kernel.results])
        return pull_back(self.formula, options, needs, saved, grads)

    def note_backward(self, node: Any, saved: Named) -> None:  # noqa: B027
        """Sees each node whose backward is traced."""

    def jvp(self, options: Any, operands: Named, results: Named, tangents: Named) -> Named:
        """The results' tangents. `operands` are still dual."""
        duals = self.formula(options, **operands)
        return {name: _tangent(duals[name]) for name in results if name not in self.constant_results}

    def prepare(self, options: Any, device: torch.device, layouts: Layouts) -> Launcher:
        """It is traced, so what it gives holds sizes only as a `partial`'s arguments."""
        return launch.prepare(self.kernel, options, device, layouts)

    def aligned(self, options: Any, operands: Named) -> Named:
        """A public call's operands, or their `ArrayInfo`s, with the axes of size 1 that kernels need."""
        return operands

    def node_results(self, options: Any) -> tuple[str, ...]:
        """Those that the caller asked for. `saves` may add more, such as bits for backward."""
        return self.kernel.results[: self.schema_for(options).result_count]

    def schema_for(self, options: Any) -> Schema:
        return self.schemas[0]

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

    run_unchecked = eager.run_unchecked

    def __call__(self, options: Any, /, **named: Any) -> Results:
        operands = tuple(map(named.get, self.operands))
        if (launcher := eager.launcher_for(self, options, operands)) is not None:
            return self.all_results(launcher(*operands))
        named = {name: value for name, value in named.items() if value is not None}
        return self.by_formula(options, named) if exports_plainly() else self.dispatcher.call(options, named)

    def by_formula(self, options: Any, operands: Named) -> Results:
        return tuple(map(self.formula(options, **operands).get, self.kernel.results))

    def all_results(self, results: Results) -> Results:
        """An autograd node leaves out the last results if they are not wanted."""
        return results + (None,) * (len(self.kernel.results) - len(results))


def _tangent(dual: Tensor) -> Tensor:
    tangent = unpack_dual(dual, level=0).tangent
    return torch.zeros_like(dual) if tangent is None else tangent
