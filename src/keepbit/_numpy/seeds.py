"""Seeds in NumPy: an int, one draw from a generator, or fresh entropy."""

import os
from typing import Any, TypeAlias

import numpy as np

from keepbit._contract.scalars import check_seed
from keepbit._contract.shard import check_shard_has_seed

Seed: TypeAlias = "int | np.integer[Any] | np.random.Generator | None"


def resolve_seed(seed: Seed, p: float, shard: Any) -> int:
    """Check `seed`, and draw only if `p` needs a mask. So call it after every other check."""
    if p > 0.0:
        check_shard_has_seed(shard, seed)
    if seed is None:
        return int.from_bytes(os.urandom(8)) if p > 0.0 else 0
    if not isinstance(seed, (int, np.integer)) and isinstance(seed, np.random.Generator):
        return int(seed.integers(2**64, dtype=np.uint64)) if p > 0.0 else 0
    return check_seed(seed, "an int, a numpy.random.Generator or None")


def resolve_seed_again(seed: Seed, p: float, shard: Any) -> int:
    """For a call that must make an earlier call's mask again, which no new draw would give."""
    if p == 0.0:
        return resolve_seed(seed, p, shard)
    wanted = "the int that the forward call had, to make the same mask again"
    if seed is None:
        raise ValueError(f"seed is None; it must be {wanted}")
    return check_seed(seed, wanted)
