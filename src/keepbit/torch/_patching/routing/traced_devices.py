"""What `devices` asks while the compiler traces it. Importing this loads the compiler."""

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true as statically_known_true

from keepbit.torch._runtime.triton import availability


@torch.compiler.assume_constant_result
def device_obstacle(device: torch.device) -> str:
    return availability.device_obstacle(device)
