"""PyG's `softmax`, read as a call of `segment_softmax`."""

import torch_geometric.utils
from torch import Tensor

from keepbit.torch import segment_softmax
from keepbit.torch._arguments.tensors import uncovered


def softmax(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
) -> Tensor:
    """`torch_geometric.utils.softmax`: a softmax along `dim` within each group, given by `index` or by `ptr`.

    A group whose every element is -inf gives zeros, where PyG gives NaN.
    """
    index, ptr = (
        each.as_tensor() if isinstance(each, torch_geometric.Index) else each for each in (index, ptr)
    )
    groups = index if ptr is None else ptr
    if groups is None or groups.ndim != 1 or uncovered("src", src):
        return torch_geometric.utils.softmax(src, index, ptr, num_nodes, dim)
    x = src.movedim(dim, 0)
    y = segment_softmax(x, index, num_segments=num_nodes) if ptr is None else segment_softmax(x, offsets=ptr)
    return y.movedim(0, dim)
