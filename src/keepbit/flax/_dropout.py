"""The NNX dropout layer."""

import jax
from flax import nnx

from keepbit._contract.arrays import check_float
from keepbit._contract.scalars import as_tuple, check_axis, check_flag, check_probability
from keepbit.jax import dropout
from keepbit.jax._arguments import given, info, static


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
        # A bad argument must not cost the stream a key, so the checks come first.
        x = given("inputs", inputs)
        check_float("inputs", info(x).dtype)
        axes = {
            check_axis("an axis in broadcast_dims", axis, x.ndim) for axis in as_tuple(self.broadcast_dims)
        }
        seed = None if rate == 1.0 else self._next_key(self.rngs if rngs is None else rngs)
        return dropout(x, rate, seed=seed, shared_axes=tuple(axes))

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
