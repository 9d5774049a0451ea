"""keepbit's dropout and attention in Flax NNX models. `keepbit.flax.linen` has Linen's layer."""

from keepbit._contract.bitmask import BitMask
from keepbit._contract.extras import needs_extra as _needs_extra
from keepbit._contract.shard import Shard

with _needs_extra("flax", "jax", "flax"):
    from keepbit.flax import linen as linen
    from keepbit.flax._dropout import Dropout
    from keepbit.flax._patch import patch, unpatch

__all__ = ["BitMask", "Dropout", "Shard", "patch", "unpatch"]
