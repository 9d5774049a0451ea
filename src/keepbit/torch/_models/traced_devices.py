"""What `devices` asks while the compiler traces it. Importing this loads the compiler."""

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from keepbit.torch._triton import availability


@torch.compiler.assume_constant_result
def device_obstacle(device: torch.device) -> str:
    return availability.device_obstacle(device)


def is_surely_at_least(size: int, bound: int) -> bool:
    """With no guard, which on a dynamic size would add graphs that the stock model does not have."""
    return statically_known_true(size >= bound)
