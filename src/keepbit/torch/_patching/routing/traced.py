"""What routing asks while the compiler traces it. Importing this loads the compiler."""

import torch

from keepbit.torch._patching.routing import checkpoints


@torch.compiler.assume_constant_result
def is_in_checkpoint() -> bool:
    """Whether one lies between the innermost router and the function that is being compiled."""
    return any(checkpoints.in_scope())
