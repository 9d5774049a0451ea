"""The parts of `dot_product_attention` that no kernel covers. They hold all the scores."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from keepbit._contract.attention import AttentionOptions
from keepbit._contract.softmax import SoftmaxOptions
from keepbit._formulas.visibility import restrict
from keepbit.jax._dropout_tasks import Dropout
from keepbit.jax._mask import Mask
from keepbit.jax._namespace import XP
from keepbit.jax._primitive import run
from keepbit.jax._softmax_tasks import Softmax
from keepbit.jax._task import Operands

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
        for_scores = for_values = functools.partial(jnp.einsum, precision=precision, _dot_general=dot_general)
    return None if for_scores is None or for_values is None else Einsums(for_scores, for_values)


def sow(module: Any, weights: jax.Array) -> None:
    from flax import nnx  # only a Flax layer passes a module, and keepbit.jax works without Flax

    collection = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
    module.sow(collection, "attention_weights", weights)


class HeldScores:
    """`query`, `key` and `value` are `(..., T, N, D)`, and `masks` are from `visibility_operands`."""

    def __init__(
        self,
        query: jax.Array,
        key: jax.Array,
        masks: Operands,
        options: AttentionOptions,
        einsums: Einsums | None,
    ) -> None:
        self._masks, self._options = masks, options
        compute = XP.compute_type(query)
        plain = functools.partial(jnp.einsum, precision="highest", preferred_element_type=compute)
        self._einsums = einsums or Einsums(plain, plain)
        products = self._einsums.for_scores("...qhd,...khd->...hqk", query, self._for_each_head(key))
        self._scores = products.astype(compute)

    def _for_each_head(self, grouped: jax.Array) -> jax.Array:
        return jnp.repeat(grouped, self._options.scores[-3] // grouped.shape[-2], axis=-2)

    def weights(self) -> jax.Array:
        """Before dropout, as Flax sows them."""
        softmax = Softmax(SoftmaxOptions(-1, self._options.scale, 1.0, self._options.band), log=False)
        return run(softmax, {"x": self._scores} | self._masks)[0]

    def output(self, value: jax.Array, seed: Any) -> jax.Array:
        dropout = Dropout(Mask(self._options.p, self._options.box.whole), self._scores.dtype.name)
        kept = run(dropout, {"x": self.weights(), "seed": seed})[0].astype(value.dtype)
        return self._einsums.for_values("...hqk,...khd->...qhd", kept, self._for_each_head(value))

    def log_sum_exp(self) -> jax.Array:
        """`jax.nn`'s residual: `(..., T, N)`, with no gradient."""
        scores, options = self._scores, self._options
        where, lengths, bias = (self._masks.get(name) for name in ("where", "lengths", "bias"))
        visible = restrict(
            XP, jnp.ones_like(scores, bool), where, lengths, bias, scores.ndim - 1, options.band
        )
        logits = jnp.where(visible, scores * options.scale + (0.0 if bias is None else bias), -jnp.inf)
        return jax.nn.logsumexp(jax.lax.stop_gradient(logits), axis=-1).swapaxes(-1, -2)
