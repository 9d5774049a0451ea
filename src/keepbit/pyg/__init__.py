"""PyTorch Geometric's attention layers and softmax, on keepbit's kernels."""

from keepbit._contract.extras import needs_extra as _needs_extra

with _needs_extra("pyg", "torch", "torch_geometric"):
    from keepbit.pyg._layers import GATConv, GATv2Conv, TransformerConv
    from keepbit.pyg._patch import patch, unpatch
    from keepbit.pyg._softmax import softmax

__all__ = ["GATConv", "GATv2Conv", "TransformerConv", "patch", "softmax", "unpatch"]
