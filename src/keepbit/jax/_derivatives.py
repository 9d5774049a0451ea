"""A definition's tangent and gradient, as JAX wants them: a linear map, and its transpose."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from keepbit._contract.masks import MASKS
from keepbit.jax._blocks import by_blocks
from keepbit.jax._namespace import XP, JaxNamespace, Operands, Results, one_step
from keepbit.jax._operands import PER_EXAMPLE, known_as, types_of
from keepbit.jax._task import Task

Run = Callable[[Task, Operands], Results]

_TANGENT = "tangent_of_"


class Calls(JaxNamespace):
    """A definition's calls of other operators go to `evaluate`, and have the calling task's axes."""

    def __init__(self, evaluate: Run, caller: Task | None = None) -> None:
        super().__init__(jnp)
        self._evaluate, self._axes = evaluate, (caller.mapped, caller.heads_last) if caller else ()

    def run(self, operator: Any, options: Any, /, **operands: Any) -> Operands:
        task = Task(operator, options, *self._axes)
        operands = dict(sorted(operands.items(), key=lambda item: operator.operands.index(known_as(item[0]))))
        evaluate = by_blocks if operator.is_by_blocks else self._evaluate
        return dict(zip(task.result_names(operands), evaluate(task, operands), strict=True))


@dataclass(frozen=True)
class Tangent(Task):
    """Forward mode, from what the operator saves. Under `grad` it is never run, only transposed."""

    def parts(self, operands: Operands) -> tuple[Task, Operands, Operands]:
        """The operator's own task, those of its operands that were saved, and the tangents."""
        own = {name: x for name, x in operands.items() if known_as(name) in self.operator.operands}
        tangents = {name.removeprefix(_TANGENT): x for name, x in operands.items() if _TANGENT in name}
        return Task(**vars(self)), own, tangents

    def _types(self, operands: Operands) -> Operands:
        task, own, _ = self.parts(operands)
        if self.operator.operands[0] not in own:
            return {"out": operands["out"]}
        types = zip(task.result_names(own), task.result_types(own), strict=True)
        return {
            name: operands.get(name, aval)
            for name, aval in types
            if name not in self.operator.constant_results
        }

    def result_names(self, operands: Operands) -> list[str]:
        return list(self._types(operands))

    def result_types(self, operands: Operands) -> Results:
        return list(self._types(operands).values())

    def formula(self, operands: Operands, evaluate: Run = Task.formula) -> Results:
        task, own, tangents = self.parts(operands)
        saved = {name: array for name, array in operands.items() if _TANGENT not in name}
        found = self.operator.tangent(Calls(evaluate, task), self.options, saved, tangents)
        if found is None:  # This starts again from the inputs, so derivatives through `out` are not missed.
            moving = {name: own[name] for name in tangents}
            _, listed = jax.jvp(lambda moved: task.formula(own | moved), (moving,), (tangents,))
            found = dict(zip(task.result_names(own), listed, strict=True))
        return [found[name] for name in self.result_names(types_of(operands))]

    def kernel(self, operands: Operands) -> Results:
        return self.formula(operands, Task.kernel)

    def never_broadcast(self, operands: Operands) -> set[str]:
        # Each example has gradients of its own, and they have their operands' shapes.
        return operands.keys() - {*PER_EXAMPLE, *MASKS} | self.parts(operands)[2].keys()


def _saved(task: Task, known: Operands, needs: Any) -> Operands:
    """Backward makes a mask again from its seed, where a definition would keep the bits."""
    names = task.operator.saves(task.options, needs)[1]
    kept = (*names, "seed") if "bits" in names else names
    return {name: array for each in kept for name, array in known.items() if known_as(name) == each}


@one_step("run", "task", "names")
def _keeping_flags(arrays: Results, *, run: Run, task: Task, names: tuple[str, ...]) -> Results:
    """Under `grad(jit(f))`, `debug_infs` checks what backward keeps. So a -inf is kept as a flag."""
    given = dict(zip(names, arrays, strict=True))
    hidden = {name: given[name] == -jnp.inf for name in ("out", "bias", "sinks") if name in given}

    def filled(operands: Operands, value: float) -> Operands:
        return operands | {name: jnp.where(hidden[name], value, operands[name]) for name in hidden}

    finite = filled(given, 0.0)
    return jax.checkpoint(lambda: run(task, filled(finite, -jnp.inf)))()


def tangents_of(
    run: Run, task: Task, operands: Operands, results: Operands, tangents: Operands
) -> Operands | None:
    """Those of the results that are not zero. None has JAX differentiate the formula."""
    operator, known = task.operator, operands | results
    if not tangents or operator.constant_results == operator.results:
        return {}
    if isinstance(task, Tangent):
        return None
    if operator.linear:  # its tangent is then made of linear tasks, which JAX can transpose
        return operator.tangent(Calls(run, task), task.options, known, tangents)
    saved = _saved(task, known, tangents)
    if not saved.keys() & results.keys():  # no kernel gives its gradient
        return None
    linear, given = Tangent(**vars(task)), saved | {_TANGENT + name: x for name, x in tangents.items()}
    # With `jit` off nothing checks what is kept, and backward would be caught putting the -inf back.
    if jax.debug_infs.value and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        found = _keeping_flags(list(given.values()), run=run, task=linear, names=tuple(given))
    else:
        found = run(linear, given)
    return dict(zip(linear.result_names(types_of(given)), found, strict=True))


def _fitted(gradient: jax.Array, aval: Any) -> jax.Array:
    """Summed, cast and split to be of that type."""
    if axes := [axis for axis, size in enumerate(aval.shape) if size != gradient.shape[axis]]:
        gradient = gradient.astype(XP.compute_type(gradient)).sum(axes, keepdims=True)
    gradient = gradient.astype(aval.dtype)
    is_misplaced = (
        aval.sharding.mesh.explicit_axes and jax.typeof(gradient).sharding.spec != aval.sharding.spec
    )
    return jax.sharding.reshard(gradient, aval.sharding) if is_misplaced else gradient


def cotangents_of(run: Run, task: Task, operands: Operands, cotangents: Operands) -> Operands:
    """For each operand that is undefined. The transpose of a linear map is its gradient, at any point."""
    types = {name: array.aval for name, array in operands.items() if ad.is_undefined_primal(array)}
    needs = [name.removeprefix(_TANGENT) for name in types]
    if not isinstance(task, Tangent) and not set(needs) <= set(task.operator.linear):
        raise NotImplementedError(f"{task.operator} is not linear, so it has no transpose")
    saved = _saved(task, operands | types, needs)
    found = task.operator.backward(Calls(run, task), task.options, needs, saved, cotangents)
    if found is None:
        zeros = {name: ad.zeros_like_aval(aval) for name, aval in types.items()}
        (found,) = jax.vjp(lambda moved: run(task, operands | moved), zeros)[1](list(cotangents.values()))
    return {name: _fitted(found[need], types[name]) for name, need in zip(types, needs, strict=True)}
