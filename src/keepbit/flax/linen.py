"""keepbit's dropout in Flax Linen models."""

from __future__ import annotations

import jax
from flax import linen

from keepbit.flax._layer import drop

__all__ = ["Dropout"]


# Linen names a layer after its class, and folds that name into its keys, so this must be `Dropout` too.
class Dropout(linen.Dropout):
    """`linen.Dropout` with keepbit's mask. Backward keeps only the key.

    It has the same arguments and automatic name, and takes the same keys from its stream as its parent.
    """

    @linen.compact
    def __call__(
        self, inputs: jax.Array, deterministic: bool | None = None, rng: jax.Array | None = None
    ) -> jax.Array:
        """Drop from `inputs`. Give `deterministic` here or to the layer. `rng` stands in for the stream."""
        return drop(
            inputs,
            self.rate,
            self.broadcast_dims,
            linen.merge_param("deterministic", self.deterministic, deterministic),
            lambda: self.make_rng(self.rng_collection) if rng is None else rng,
        )
