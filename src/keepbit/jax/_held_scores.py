"""The parts of `dot_product_attention` that no kernel covers. They hold all the scores."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from keepbit._operators.attention import (
    AttentionOptions,
    visible_scores,
    zero_empty_queries,
    zero_unseen_keys,
)
from keepbit._operators.dropout import DROPOUT
from keepbit._operators.softmax import SOFTMAX, SoftmaxOptions, form_logits
from keepbit.jax._internals import einsum_through
from keepbit.jax._namespace import XP, Operands, one_step, standard_promotion
from keepbit.jax._primitive import run
from keepbit.jax._task import Task

Einsum = Callable[..., jax.Array]


class Einsums(NamedTuple):
    """Linen lets a model bring its own products, quantized ones for example."""

    for_scores: Einsum
    for_values: Einsum


def check_einsums(
    dot_general: Callable | None, for_scores: Einsum | None, for_values: Einsum | None, precision: Any
) -> Einsums | None:
    if (for_scores is None) != (for_values is None) or (for_scores is not None and dot_general is not None):
        raise ValueError(
            "qk_attn_weights_einsum, attn_weights_value_einsum and einsum_dot_general do not go together "
            "as given; pass the first two, or the third alone"
        )
    if dot_general is not None:
        for_scores = for_values = einsum_through(dot_general, precision)
    return None if for_scores is None or for_values is None else Einsums(for_scores, for_values)


def sow(module: Any, weights: jax.Array) -> None:
    from flax import nnx  # only a Flax layer passes a module, and keepbit.jax works without Flax

    collection = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
    module.sow(collection, "attention_weights", weights)


def _heads_last(rows: jax.Array, dtype: Any) -> jax.Array:
    return rows.astype(dtype).swapaxes(-2, -3)


@one_step("scale")
def _log_sum_exp(scores: jax.Array, visible: jax.Array, bias: jax.Array | None, *, scale: float) -> jax.Array:
    logits = form_logits(XP, scores, visible, bias, scale)
    return jax.nn.logsumexp(jax.lax.stop_gradient(logits), axis=-1)


class HeldScores:
    """`q`, `k` and `v` are `attention`'s, and `masks` are from `score_operands`.

    The einsums get the axis order and the type that Linen would give them.
    """

    @standard_promotion()
    def __init__(
        self, q: jax.Array, k: jax.Array, masks: Operands, options: AttentionOptions, einsums: Einsums | None
    ) -> None:
        compute = XP.compute_type(q)
        plain = functools.partial(jnp.einsum, precision="highest", preferred_element_type=compute)
        self._masks, self._options, self._einsums = masks, options, einsums or Einsums(plain, plain)
        self._bias = masks["bias"].astype(compute) if "bias" in masks else None
        self._visible = visible_scores(XP, options._replace(p=0.0), q, **masks | {"bias": self._bias})
        queries = _heads_last(zero_empty_queries(XP, q, self._visible), q.dtype)
        keys = _heads_last(zero_unseen_keys(XP, k, self._visible), k.dtype)
        self._scores = self._einsums.for_scores("...qhd,...khd->...hqk", queries, keys).astype(compute)

    def weights(self) -> jax.Array:
        """Before dropout, as Flax sows them."""
        options = SoftmaxOptions(self._scores.ndim - 1, self._options.scale, 1.0, self._options.band)
        return run(Task(SOFTMAX, options), {"x": self._scores} | self._masks)[0]

    @standard_promotion()
    def output(self, v: jax.Array, seed: Any) -> jax.Array:
        """`(..., H, Q, E)`, as `attention` gives it."""
        dropout = Task(DROPOUT, self._options.dropout)
        kept = run(dropout, {"x": self.weights(), "seed": seed})[0].astype(v.dtype)
        values = _heads_last(zero_unseen_keys(XP, v, self._visible), v.dtype)
        out = self._einsums.for_values("...hqk,...khd->...qhd", kept, values)
        return zero_empty_queries(XP, out.swapaxes(-2, -3), self._visible)

    @standard_promotion()
    def log_sum_exp(self) -> jax.Array:
        """`(..., H, Q)`, with no gradient."""
        return _log_sum_exp(self._scores, self._visible, self._bias, scale=self._options.scale)
