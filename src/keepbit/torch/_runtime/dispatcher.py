"""The route through `torch.ops.keepbit`, where all of PyTorch's machinery sees a built-in operator."""

from functools import partial
from typing import Any

import torch

from keepbit._formulas.namespace import Named
from keepbit._strides.replay import prepared
from keepbit.torch._private.autograd import Modes, below_autograd, one_transform_level
from keepbit.torch._private.compiler import exports_plainly
from keepbit.torch._private.dispatch import FunctionalTensor
from keepbit.torch._runtime import launch
from keepbit.torch._runtime.autograd import make_step
from keepbit.torch._runtime.backend import thread_counts
from keepbit.torch._runtime.batching import batched_call
from keepbit.torch._runtime.flops import teach_counters
from keepbit.torch._runtime.launch import Launcher, Results
from keepbit.torch._runtime.recompute import refuse_redrawn_seed
from keepbit.torch._runtime.schema import Schema
from keepbit.torch._runtime.signatures import device_of, layouts_of, signature

_LIBRARY = torch.library.Library("keepbit", "DEF")


def _prepare(operator: Any, options: Any, signatures: Any, *_: Any) -> Launcher:
    return operator.prepare(options, device_of(signatures), layouts_of(operator.tensors, signatures))


class DispatcherRoute:
    """Registers one `Operator`'s schemas, and answers the dispatcher's calls of them."""

    def __init__(self, operator: Any) -> None:
        self.operator = operator
        for schema in self.operator.schemas:
            _LIBRARY.define(schema.text, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
            schema.op = getattr(torch.ops.keepbit, schema.name).default
            _LIBRARY.impl(
                schema.name, partial(self._flat, schema, self._compute), "CompositeExplicitAutograd"
            )
            _LIBRARY.impl(schema.name, partial(self._flat, schema, self._autograd_step), "Autograd")
            torch.library.register_fake(schema.op, partial(self._flat, schema, self._allocate), lib=_LIBRARY)
            torch.library.register_vmap(schema.op, partial(self._vmap_step, schema), lib=_LIBRARY)

    def call(self, options: Any, operands: Named) -> Results:
        schema = self.operator.schema_for(options)
        if not torch.compiler.is_dynamo_compiling() and self.operator.definition.has_products:
            teach_counters(
                schema.op.overloadpacket,
                lambda *flat: self.operator.definition.flops(*schema.unflatten(flat)),
            )
        results = schema.op(*schema.flatten(options, operands))
        results = results if schema.result_count > 1 else (results,)
        wanted = launch.describe(self.operator.definition, options, operands)
        return tuple(results[at] if name in wanted else None for at, name in enumerate(self.operator.results))

    def _as_returned(self, schema: Schema, results: Results, operands: Named) -> Any:
        """A schema has no absent result, so an empty one stands for it."""
        first = operands[self.operator.tensors[0]]
        returned = [
            first.new_empty(0, dtype=torch.uint8 if name == "bits" else None) if result is None else result
            for name, result in zip(self.operator.results[: schema.result_count], results, strict=False)
        ]
        return tuple(returned) if schema.result_count > 1 else returned[0]

    def _flat(self, schema: Schema, method: Any, *arguments: Any) -> Any:
        options, operands = schema.unflatten(arguments)
        return self._as_returned(schema, method(options, operands), operands)

    def _allocate(self, options: Any, operands: Named) -> Results:
        return launch.allocate(self.operator.definition, options, operands)

    def _compute(self, options: Any, named: Named) -> Results:
        operands = tuple(map(named.get, self.operator.operands))
        signatures = tuple(map(signature, operands[: len(self.operator.tensors)]))
        return prepared(_prepare, self.operator, options, signatures, *thread_counts())(*operands)

    def _autograd_step(self, options: Any, named: Named) -> Results:
        # `register_autograd` would silently give a zero tangent, and refuse `torch.func.grad`.
        if exports_plainly():  # of a program that was exported before
            return self.operator.by_formula(options, named)
        if isinstance(named.get("seed"), FunctionalTensor):
            refuse_redrawn_seed(named["seed"])
        modes = Modes.now()

        def run(options: Any, *operands: Any) -> Results:
            pairs = zip(self.operator.operands, operands, strict=True)
            given = {name: value for name, value in pairs if value is not None}
            with below_autograd():  # of this level. Outer `torch.func` levels still need the caller's modes.
                return modes.call(self.call, options, given)

        operands = tuple(map(named.get, self.operator.operands))
        needs = self.operator.needs(
            [name for name, each in named.items() if name != "seed" and each.requires_grad]
        )
        step = make_step(self.operator, options, needs, lambda options: partial(run, options))
        with one_transform_level():
            return self.operator.all_results(self.operator.apply(step, *operands))

    def _vmap_step(self, schema: Schema, info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, Any]:
        options, operands = schema.unflatten(arguments)
        dims = {
            name: in_dims[at]
            for name, at in schema.places.items()
            if name in operands and in_dims[at] is not None
        }
        results, unbatched = batched_call(self.operator, options, operands, dims, info.batch_size)
        pairs = zip(self.operator.results[: schema.result_count], results, strict=False)
        out_dims = tuple(None if result is None or name in unbatched else 0 for name, result in pairs)
        return self._as_returned(schema, results, operands), out_dims if len(out_dims) > 1 else out_dims[0]
