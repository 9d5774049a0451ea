"""One description of an operator, and the two routes by which a call reaches its kernel.

The eager route serves plain calls, from a cache of prepared launchers. Every other call goes through
`torch.ops.keepbit`, where compile, export, `torch.func`, forward mode, dispatch modes and subclasses see it
as they see a built-in operator.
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
from keepbit.torch import _internals, _launch
from keepbit.torch._guards import GuardedCache, key_for
from keepbit.torch._internals import are_bare, autocast_state, is_bare_call, is_traced
from keepbit.torch._launch import Launcher, Named, Operands, Results
from keepbit.torch._operators.autograd import Gradient, Recorded, Step
from keepbit.torch._operators.batching import batched_call
from keepbit.torch._operators.flops import teach_counters
from keepbit.torch._operators.plain import exports_plainly, pull_back
from keepbit.torch._operators.schema import Schema
from keepbit.torch._seeds import draw_on_host, resolve_seed

_LIBRARY = torch.library.Library("keepbit", "DEF")


class Unchecked(NamedTuple):
    """A public call that has not been seen yet."""

    key: Hashable
    tensors: Operands


class _Checked(NamedTuple):
    launcher: Launcher
    p: float | None  # None for an operator that takes no seed
    draws_on_host: bool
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

    def __init__(self) -> None:
        self.tensors = tuple(name for name in self.schemas[0].tensors if name != "seed")
        self.operands = (*self.tensors, "seed") if "seed" in self.kernel.operands else self.tensors
        function: Any = type(type(self).__name__, (Recorded,), {})  # so that graph nodes carry the name
        self.apply = function.apply
        self._launchers: GuardedCache[Launcher] = GuardedCache()
        self._checked: GuardedCache[_Checked] = GuardedCache()
        self._unrecorded: GuardedCache[Launcher] = GuardedCache()
        for schema in self.schemas:
            _LIBRARY.define(schema.text, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
            schema.op = getattr(torch.ops.keepbit, schema.name).default
            _LIBRARY.impl(
                schema.name, partial(self._flat, schema, self._compute), "CompositeExplicitAutograd"
            )
            _LIBRARY.impl(schema.name, partial(self._flat, schema, self._autograd_step), "Autograd")
            torch.library.register_fake(schema.op, partial(self._flat, schema, self._allocate), lib=_LIBRARY)
            torch.library.register_vmap(schema.op, partial(self._vmap_step, schema), lib=_LIBRARY)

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
            return gradient.run(saved, grads)
        return pull_back(self.formula, options, needs, saved, grads)

    def jvp(self, options: Any, operands: Named, results: Named, tangents: Named) -> Named:
        """The results' tangents. `operands` are still dual."""
        duals = self.formula(options, **operands)
        return {name: _tangent(duals[name]) for name in results if name not in self.constant_results}

    def prepare(self, options: Any, operands: Named) -> Launcher:
        """`operands` are in order, with None for those that are absent."""
        return _launch.prepare(self.kernel, options, operands)

    def flops(self, options: Any, operands: Named) -> int:
        """Those of its matrix products, which are all that `FlopCounterMode` counts."""
        return 0

    def schema_for(self, options: Any) -> Schema:
        return self.schemas[0]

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
        launcher, p, draws_on_host, autocast = checked
        if autocast and autocast != autocast_state():
            return Unchecked(key, tensors)
        if p is None:
            return launcher(tensors)
        return launcher((*tensors, draw_on_host() if draws_on_host else self.seed(seed, tensors[0], p, None)))

    def __call__(self, options: Any, call: Unchecked | None = None, /, **named: Any) -> Results:
        operands = tuple(map(named.get, self.operands))
        if (launcher := self.launcher(options, operands)) is not None:
            if call is not None and all(a is b for a, b in zip(call.tensors, operands, strict=False)):
                self._checked.keep(call.key, call.tensors, self._remembered(launcher, options, operands[-1]))
            return self._whole(launcher(operands))
        named = {name: value for name, value in named.items() if value is not None}
        if exports_plainly():
            return tuple(map(self.formula(options, **named).get, self.kernel.results))
        return self.dispatch(options, named)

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

    def _remembered(self, launcher: Launcher, options: Any, seed: Any) -> _Checked:
        if "seed" not in self.operands:
            return _Checked(launcher, None, False, autocast_state())
        is_drawn_number = isinstance(seed, int) and not getattr(options, "dropout", options).seed_is_given
        return _Checked(
            launcher, options.p, is_drawn_number and type(self).seed is Operator.seed, autocast_state()
        )

    def _whole(self, results: Results) -> Results:
        """An autograd node leaves out a last result that is not wanted."""
        return results + (None,) * (len(self.kernel.results) - len(results))

    def _needs(self, operands: Operands) -> frozenset[str]:
        pairs = zip(self.tensors, operands, strict=False) if torch.is_grad_enabled() else ()
        return frozenset(name for name, tensor in pairs if tensor is not None and tensor.requires_grad)

    def _eager(self, options: Any, operands: Operands) -> Launcher:
        named = dict(zip(self.operands, operands, strict=True))
        if not (needs := self._needs(operands)):
            return self.prepare(options, named)
        step, apply = Step(self, options, needs, lambda options: self.prepare(options, named)), self.apply
        return lambda operands: apply(step, *operands)

    # The route through the dispatcher.

    def dispatch(self, options: Any, operands: Named) -> Results:
        schema = self.schema_for(options)
        if not torch.compiler.is_dynamo_compiling() and type(self).flops is not Operator.flops:
            teach_counters(schema.op.overloadpacket, lambda *flat: self.flops(*schema.unflatten(flat)))
        results = schema.op(*schema.flatten(options, operands))
        results = results if schema.result_count > 1 else (results,)
        wanted = _launch.describe(self.kernel, options, operands)
        return tuple(results[at] if name in wanted else None for at, name in enumerate(self.kernel.results))

    def _as_returned(self, schema: Schema, results: Results, operands: Named) -> Any:
        """A schema has no absent result, so an empty one stands for it."""
        first = operands[self.tensors[0]]
        returned = [
            first.new_empty(0, dtype=torch.uint8 if name == "bits" else None) if result is None else result
            for name, result in zip(self.kernel.results[: schema.result_count], results, strict=False)
        ]
        return tuple(returned) if schema.result_count > 1 else returned[0]

    def _flat(self, schema: Schema, method: Any, *arguments: Any) -> Any:
        options, operands = schema.unflatten(arguments)
        return self._as_returned(schema, method(options, operands), operands)

    def _allocate(self, options: Any, operands: Named) -> Results:
        return _launch.allocate(self.kernel, options, operands)

    def _compute(self, options: Any, named: Named) -> Results:
        operands = tuple(map(named.get, self.operands))
        tensors = operands[: len(self.tensors)]
        key = key_for(options, tensors[0])
        if (launcher := self._unrecorded.find(key, tensors)) is None:
            launcher = self._unrecorded.keep(
                key, tensors, self.prepare(options, dict(zip(self.operands, operands, strict=True)))
            )
        return launcher(operands)

    def _autograd_step(self, options: Any, named: Named) -> Results:
        # `register_autograd` would silently give a zero tangent, and refuse `torch.func.grad`.
        if exports_plainly():  # of a program that was exported before
            return tuple(map(self.formula(options, **named).get, self.kernel.results))
        modes = torch.is_grad_enabled(), _internals.forward_mode_is_enabled()

        def run(options: Any, operands: Operands) -> Results:
            with _internals.below_autograd(*modes):
                pairs = zip(self.operands, operands, strict=True)
                return self.dispatch(options, {name: value for name, value in pairs if value is not None})

        operands = tuple(map(named.get, self.operands))
        step = Step(self, options, self._needs(operands), lambda options: partial(run, options), True)
        with _internals.one_transform_level():
            return self._whole(self.apply(step, *operands))

    def _vmap_step(self, schema: Schema, info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, Any]:
        options, operands = schema.unflatten(arguments)
        dims = {name: dim for name, dim in zip(schema.tensors, in_dims, strict=False) if dim is not None}
        results, unbatched = batched_call(self, options, operands, dims, info.batch_size)
        pairs = zip(self.kernel.results[: schema.result_count], results, strict=False)
        out_dims = tuple(None if result is None or name in unbatched else 0 for name, result in pairs)
        return self._as_returned(schema, results, operands), out_dims if len(out_dims) > 1 else out_dims[0]


def _tangent(dual: Tensor) -> Tensor:
    tangent = unpack_dual(dual, level=0).tangent
    return torch.zeros_like(dual) if tangent is None else tangent
