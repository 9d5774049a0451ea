"""The NNX dropout layer."""

import jax
from flax import nnx

from keepbit._contract.scalars import check_flag, check_probability
from keepbit.jax import dropout
from keepbit.jax._arguments import static


class Dropout(nnx.Dropout):
    """`nnx.Dropout` with keepbit's mask. Backward keeps only the key.

    It has the same arguments and state, and takes one key from its stream a call, as its parent does.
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
        rate = check_probability("rate", static("rate", self.rate))
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            raise ValueError(
                "deterministic is None; pass True or False to the layer or to the call, "
                "or call the model's train() or eval()"
            )
        if rate == 0.0 or check_flag("deterministic", static("deterministic", deterministic)):
            return inputs
        shared_axes = {
            axis + inputs.ndim if -inputs.ndim <= axis < 0 else axis for axis in self.broadcast_dims
        }
        # A bad argument must not cost the stream a key, so a call that draws nothing checks them first.
        dropout(inputs, rate, shared_axes=tuple(shared_axes), training=False)
        seed = None if rate == 1.0 else self._next_key(self.rngs if rngs is None else rngs)
        return dropout(inputs, rate, seed=seed, shared_axes=tuple(shared_axes))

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
