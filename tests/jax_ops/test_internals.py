"""Each private name of JAX still means what keepbit takes it to mean."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from keepbit.jax import _internals


def test_a_listed_primitive_is_told_its_devices():
    told, probe = [], Primitive("probe")
    probe.def_abstract_eval(lambda x: x)

    def lower(context, x):
        told.append(context.module_context.axis_context.device_assignment)
        return [x]

    mlir.register_lowering(probe, lower)
    _internals.lower_with_devices(probe)
    jax.jit(probe.bind).lower(jnp.ones(2))
    assert told == [(jax.devices()[0],)]


def test_an_einsum_multiplies_by_the_given_function():
    precisions = []

    def dot_general(a, b, dimensions, precision, **options):
        precisions.append(precision)
        return jax.lax.dot_general(a, b, dimensions, precision, **options)

    einsum = _internals.einsum_through(dot_general, "highest")
    jax.eval_shape(lambda x: einsum("ij,jk->ik", x, x), jnp.ones((2, 2)))
    assert precisions == ["highest"]
