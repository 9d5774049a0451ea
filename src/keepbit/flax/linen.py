"""keepbit's dropout in Flax Linen models."""

from keepbit.flax._linen_dropout import Dropout

__all__ = ["Dropout"]
