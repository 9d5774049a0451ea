"""The NNX dropout layer."""

from __future__ import annotations

import jax
from flax import nnx

from keepbit.flax._layer import drop


class Dropout(nnx.Dropout):
    """`nnx.Dropout` with keepbit's mask. Backward keeps only the key.

    `Dropout(rate, *, broadcast_dims=(), deterministic=False, rng_collection="dropout", rngs=None)` has the
    same arguments and state as `nnx.Dropout`, and also takes one key from its stream for each call.
    """

    __module__ = "keepbit.flax"  # pickles name the public path

    def __call__(
        self,
        inputs: jax.Array,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
    ) -> jax.Array:
        """Drop from `inputs`. `deterministic` and `rngs`, if given, overrule the layer's own."""
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            raise ValueError(
                "deterministic is None; pass True or False to the layer or to the call, "
                "or call the model's train() or eval()"
            )
        source = self.rngs if rngs is None else rngs
        return drop(inputs, self.rate, self.broadcast_dims, deterministic, lambda: self._next_key(source))

    def _next_key(self, rngs: nnx.Rngs | nnx.RngStream | jax.Array | None) -> jax.Array:
        if isinstance(rngs, nnx.Rngs):
            return rngs[self.rng_collection]()
        if isinstance(rngs, nnx.RngStream):
            return rngs()
        if isinstance(rngs, jax.Array):
            return rngs
        raise (ValueError if rngs is None else TypeError)(
            f"rngs is {rngs!r}, but the layer is training; pass an nnx.Rngs, an nnx.RngStream or a key "
            "to the call, or one of the first two to the layer"
        )
