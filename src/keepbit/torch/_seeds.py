"""Seeds, given and drawn.

A seed is drawn outside the operator and from the default generator. So a compiler cannot merge two
calls into one mask, and checkpointing rewinds the draw.
"""

from typing import Any

import torch
from torch import Tensor

from keepbit._contract.scalars import check_seed
from keepbit._contract.shard import check_shard_has_seed
from keepbit.torch._internals import is_bare_call
from keepbit.torch._tensors import check_tensor

Seed = int | Tensor

_WANTED = "an int, a 0-d int64 tensor or None"
_HALF = 2**31


def draw_seed(
    generator: torch.Generator | None = None, *, device: torch.device | str | int | None = None
) -> Tensor:
    """Draw a seed for `seed=`, as a 0-d int64 tensor.

    Args:
        generator: Where to draw from. None means the default generator of `device`, which gives the
            seed that an operator with `seed=None` would have drawn.
        device: The result's device. It defaults to the generator's, or else to the default device.
    """
    if generator is None:
        return _draw_joined(device=device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator is a {type(generator).__name__}; it must be a torch.Generator or None")
    seed = _draw_joined(generator=generator, device=generator.device)
    return seed if device is None else seed.to(device)


def _draw_joined(**source: Any) -> Tensor:
    # One of Inductor's random integers holds about 32 bits, whatever its range.
    high = torch.randint(-_HALF, _HALF, (), **source)
    low = torch.randint(-_HALF, _HALF, (), **source)
    return high * 2**32 + (low + _HALF)


def _draw_on_host() -> int:
    """What `draw_seed` gives on the CPU, in one call."""
    high, low = torch.randint(-_HALF, _HALF, (2,), device="cpu").tolist()
    return high * 2**32 + low + _HALF


def check_given_seed(seed: Any, like: Tensor) -> tuple[Tensor | None, int | None]:
    """Return the seed as operators take it: a tensor beside `like`, or else a signed 64-bit number."""
    if seed is None:
        return None, None
    if isinstance(seed, torch.Generator):
        raise TypeError(
            "seed is a torch.Generator, which checkpointing would not rewind; pass "
            "seed=keepbit.torch.draw_seed(generator), drawn outside any checkpointed function"
        )
    if not isinstance(seed, Tensor):
        return None, (check_seed(seed, _WANTED) + 2**63) % 2**64 - 2**63
    check_tensor("seed", seed)
    if seed.dtype != torch.int64:
        raise TypeError(f"seed is a tensor of type {seed.dtype}; it must be {_WANTED}")
    if seed.ndim != 0:
        raise ValueError(f"seed is a tensor of shape {tuple(seed.shape)}; it must be {_WANTED}")
    if seed.device == like.device:
        return seed, 0
    if not seed.is_cpu:
        raise ValueError(
            f"seed is on {seed.device}, but the data is on {like.device}; draw it with "
            f"draw_seed(device='{like.device}'), or pass an int"
        )
    return seed.to(like.device, non_blocking=True), 0


def resolve_seed(seed: Any, like: Tensor, p: float, shard: Any) -> tuple[Tensor | None, int]:
    """Check `seed`, and draw one if none is given and `p` calls for it. This follows all other checks."""
    tensor, number = check_given_seed(seed, like)
    if p == 0.0:
        return None, 0
    if number is not None:
        return tensor, number
    check_shard_has_seed(shard, seed)
    if like.is_cpu and is_bare_call():
        return None, _draw_on_host()
    return draw_seed(device=like.device), 0
