"""One description of an operator, and the eager route to its kernel.

That route serves plain calls, from a cache of prepared launchers. Compile, export, `torch.func`, forward
mode, dispatch modes and subclasses need to see the call, and so get the route through the dispatcher.
"""

import marshal
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from keepbit._contract.kernel import Kernel
from keepbit.torch import _launch
from keepbit.torch._guards import GuardedCache, key_for
from keepbit.torch._internals import are_bare, autocast_state, is_bare_call, is_traced
from keepbit.torch._launch import Launcher, Named, Operands, Results
from keepbit.torch._operators.autograd import Gradient, Recorded, Step
from keepbit.torch._operators.dispatcher import DispatcherRoute
from keepbit.torch._operators.plain import exports_plainly, pull_back
from keepbit.torch._operators.schema import Schema
from keepbit.torch._seeds import draw_on_host, resolve_seed


class Unchecked(NamedTuple):
    """A public call that has not been seen yet."""

    key: Hashable
    tensors: Operands


class _Checked(NamedTuple):
    launcher: Launcher
    p: float | None  # None for an operator that takes no seed
    autocast: Any  # its types, if it is on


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
        self.apply, self.node_type = function.apply, function._backward_cls
        self._launchers: GuardedCache[Launcher] = GuardedCache()
        self._checked: GuardedCache[_Checked] = GuardedCache()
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

    def prepare(self, options: Any, operands: Named) -> Launcher:
        """`operands` are in order, with None for those that are absent."""
        return _launch.prepare(self.kernel, options, operands)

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

    # The eager route.

    def repeat(self, tensors: Operands, settings: tuple[Any, ...], seed: Any = None) -> Any:
        """Run a public call that has passed its checks before, and return its results.

        Otherwise return what to give `__call__` once it has passed them. `tensors` are in the schema's order.
        """
        if is_traced():
            return None
        try:  # As bytes, 1, 1.0 and True are three keys, inside a tuple too.
            packed = marshal.dumps((settings, seed is None), 2)
        except ValueError:
            return None
        key = key_for(packed, tensors[0])
        if (checked := self._checked.find(key, tensors)) is None:
            # marshal takes a NumPy number for its bare bytes.
            return Unchecked(key, tensors) if repr(marshal.loads(packed)[0]) == repr(settings) else None
        launcher, p, autocast = checked
        if autocast and autocast != autocast_state():
            return Unchecked(key, tensors)
        if p is None:
            return launcher(*tensors)
        if seed is None and p > 0.0 and tensors[0].is_cpu and not self.saves_seed:
            return launcher(*tensors, draw_on_host())  # all that `self.seed` would do
        return launcher(*tensors, self.seed(seed, tensors[0], p, None))

    def __call__(self, options: Any, call: Unchecked | None = None, /, **named: Any) -> Results:
        operands = tuple(map(named.get, self.operands))
        if (launcher := self.launcher(options, operands)) is not None:
            if call is not None and all(a is b for a, b in zip(call.tensors, operands, strict=False)):
                self._checked.keep(call.key, call.tensors, self._remembered(launcher, options))
            return self.all_results(launcher(*operands))
        named = {name: value for name, value in named.items() if value is not None}
        return self.by_formula(options, named) if exports_plainly() else self.dispatcher.call(options, named)

    def by_formula(self, options: Any, operands: Named) -> Results:
        return tuple(map(self.formula(options, **operands).get, self.kernel.results))

    def launcher(self, options: Any, operands: Operands) -> Launcher | None:
        """None if the call must go through the dispatcher."""
        tensors = operands[: len(self.tensors)]
        if is_traced() or not are_bare(
            [seed for seed in operands[len(tensors) :] if isinstance(seed, Tensor)]
        ):
            return None
        key = key_for(options, tensors[0])
        launcher = self._launchers.find(key, tensors)
        if launcher is None and is_bare_call() and are_bare(tensors):
            return self._launchers.keep(key, tensors, self._eager(options, operands))
        return launcher

    def _remembered(self, launcher: Launcher, options: Any) -> _Checked:
        return _Checked(launcher, self.drawing_rate(options), autocast_state())

    def all_results(self, results: Results) -> Results:
        """An autograd node leaves out the last results if they are not wanted."""
        return results + (None,) * (len(self.kernel.results) - len(results))

    def needs(self, operands: Operands) -> frozenset[str]:
        pairs = zip(self.tensors, operands, strict=False) if torch.is_grad_enabled() else ()
        return frozenset(name for name, tensor in pairs if tensor is not None and tensor.requires_grad)

    def _eager(self, options: Any, operands: Operands) -> Launcher:
        named = dict(zip(self.operands, operands, strict=True))
        if not (needs := self.needs(operands)):
            return self.prepare(options, named)
        return partial(self.apply, Step(self, options, needs, lambda options: self.prepare(options, named)))


def _tangent(dual: Tensor) -> Tensor:
    tangent = unpack_dual(dual, level=0).tangent
    return torch.zeros_like(dual) if tangent is None else tangent
