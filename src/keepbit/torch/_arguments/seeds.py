"""Seeds, given and drawn.

A seed is drawn outside the operator and from the default generator. So a compiler cannot merge two
calls into one mask, and checkpointing rewinds the draw.
"""

from __future__ import annotations

import array
import functools
import threading
from typing import Any

import torch
from torch import Tensor

from keepbit._contract.scalars import check_seed
from keepbit._contract.shard import check_shard_has_seed
from keepbit.torch._arguments.tensors import check_tensor, is_dtensor
from keepbit.torch._private.dispatch import is_bare_call

Seed = int | Tensor

_WANTED = "an int, a 0-d int64 tensor or None"
_HALF = 2**31


class _HostBuffer(threading.local):
    """Each thread draws into a tensor of its own, since making one costs as much as the draw."""

    @functools.cached_property
    def halves(self) -> tuple[Tensor, array.array]:
        """The tensor, and the memory under it, which is quicker to read."""
        memory = array.array("q", (0, 0))
        with torch.inference_mode(False):
            return torch.frombuffer(memory, dtype=torch.int64), memory


_HOST = _HostBuffer()


def draw_seed(
    generator: torch.Generator | None = None, *, device: torch.device | str | int | None = None
) -> Tensor:
    """Draw a seed for `seed=`, as a 0-d int64 tensor.

    Args:
        generator: Where to draw from. None means the default generator of `device`, which gives the
            seed that an operator with `seed=None` would have drawn.
        device: The result's device. It defaults to the generator's, or else to the default device.
    """
    if generator is None and torch.compiler.is_dynamo_compiling():
        from keepbit.torch._arguments import budget

        if budget.should_replay():
            return budget.draw_replayably(device)
    if generator is None:
        return _draw(device=device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator is a {type(generator).__name__}; it must be a torch.Generator or None")
    seed = _draw(generator=generator, device=generator.device)
    return seed if device is None else seed.to(device)


def _draw(**source: Any) -> Tensor:
    traced = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()
    if not traced and torch.empty(0, device=source["device"]).is_cuda:
        return torch.randint(-(2**63), 2**63 - 1, (), **source)  # one launch
    # One of Inductor's random integers holds about 32 bits, whatever its range.
    high = torch.randint(-_HALF, _HALF, (), **source)
    low = torch.randint(-_HALF, _HALF, (), **source)
    return high * 2**32 + (low + _HALF)


def draw_on_host() -> int:
    """What `draw_seed` gives on the CPU, in one call."""
    halves, view = _HOST.halves
    halves.random_(-_HALF, _HALF)
    return view[0] * 2**32 + view[1] + _HALF


def signed_seed(seed: Any) -> int:
    """A given number as an int64, which is all that PyTorch's schemas and profiler can hold."""
    return (check_seed(seed, _WANTED) + 2**63) % 2**64 - 2**63


def _check_given_seed(seed: Any, like: Tensor) -> Seed | None:
    """Return the seed as operators take it: a tensor beside `like`, or else a signed 64-bit number."""
    if seed is None:
        return None
    # In this order, since some releases' compilers cannot ask it of a tensor or a symbolic number.
    if not isinstance(seed, (Tensor, int)) and isinstance(seed, torch.Generator):
        raise TypeError(
            "seed is a torch.Generator, which checkpointing would not rewind; pass "
            "seed=keepbit.torch.draw_seed(generator), drawn outside any checkpointed function"
        )
    if not isinstance(seed, Tensor):
        return signed_seed(seed)
    check_tensor("seed", seed)
    if seed.dtype != torch.int64:
        raise TypeError(f"seed is a tensor of type {seed.dtype}; it must be {_WANTED}")
    if seed.ndim != 0:
        raise ValueError(f"seed is a tensor of shape {tuple(seed.shape)}; it must be {_WANTED}")
    if is_dtensor(seed):
        seed = seed.full_tensor()  # type: ignore[attr-defined]
    if seed.device == like.device:
        return seed
    if not seed.is_cpu:
        raise ValueError(
            f"seed is on {seed.device}, but the data is on {like.device}; draw it with "
            f"draw_seed(device='{like.device}'), or pass an int"
        )
    return seed.clone().to(like.device, non_blocking=True)  # a pinned seed may be stepped meanwhile


def seed_on_host(seed: Any) -> int:
    """A given seed as a number, wherever it lies."""
    return int(_check_given_seed(seed, seed if isinstance(seed, Tensor) else _HOST.halves[0]) or 0)


def resolve_seed(seed: Any, like: Tensor, p: float, shard: Any) -> Seed | None:
    """Check `seed`, and draw one if none is given and `p` calls for it. This follows all other checks."""
    given = _check_given_seed(seed, like)
    distributed = is_dtensor(like)
    if distributed and shard is not None:
        raise ValueError("shard is given, but a DTensor supplies its own; leave shard= out")
    if p == 0.0:
        return None
    if given is not None:
        return given
    check_shard_has_seed(shard, seed)
    if distributed:
        return None  # its ranks draw together, once the placements too have been checked
    if like.is_cpu and is_bare_call():
        return draw_on_host()
    return draw_seed(device=like.device)
