"""One-bit dropout, safe masked softmax and fused attention, on NumPy arrays."""

from keepbit._contract.bitmask import BitMask
from keepbit._contract.shard import Shard

__all__ = ["BitMask", "Shard"]
