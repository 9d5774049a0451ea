"""The collectives that the compiler can trace."""

import sys
from typing import Any

from torch import Tensor


def is_pending_collective(tensor: Tensor) -> bool:
    """Whether it is a collective's result, which waits for that at its first use."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")  # slow to import
    return collectives is not None and isinstance(tensor, collectives.AsyncCollectiveTensor)


def broadcast(tensor: Tensor, source: int, mesh: Any, mesh_axis: int) -> Tensor:
    """A broadcast along one axis of a device mesh, in a form that the compiler can trace."""
    import torch.distributed._functional_collectives as collectives

    return collectives.wait_tensor(collectives.broadcast(tensor, source, (mesh, mesh_axis)))
