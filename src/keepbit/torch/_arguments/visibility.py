"""The masks of softmax and attention, as tensors beside the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keepbit._contract.bitmask import BitMask, check_bits, rebuild_bitmask
from keepbit._contract.masks import BOUNDS, fitted_bounds
from keepbit.torch._arguments.tensors import check_beside, is_dtensor

Bounds = Tensor | int | Sequence[int]


def bits_beside(name: str, x: Tensor, mask: BitMask) -> Tensor:
    """The mask's bytes. NumPy's are copied to `x`'s device."""
    bits = mask.bits
    check_bits(bits, mask.shape)  # a mask that went through a pytree, or was resized, is unchecked
    if isinstance(bits, Tensor) and bits.device != x.device:
        raise ValueError(
            f"{name} is on {bits.device}, but the data is on {x.device}; move it there with "
            f"BitMask({name}.bits.to('{x.device}'), {name}.shape)"
        )
    return torch.tensor(np.ascontiguousarray(bits), device=x.device) if isinstance(bits, np.ndarray) else bits


def split_mask(where: Any) -> tuple[Any, tuple[int, ...] | None]:
    """A `BitMask`'s bytes and shape, if a kernel can read those as they lie. Anything else has no shape."""
    is_packed = type(where) is BitMask and type(where.bits) is Tensor and where.bits.is_contiguous()
    return (where.bits, tuple(where.shape)) if is_packed else (where, None)


def given_masks(data_name: str, x: Tensor, **masks: Any) -> dict[str, Any]:
    """Those that are not None. Python's integers become tensors."""
    given = {name: mask for name, mask in masks.items() if mask is not None}
    for name, mask in given.items():
        if name == "where" and isinstance(mask, BitMask):
            bits = bits_beside(name, x, mask)
            if is_dtensor(x) and mask._box is not None and mask._box[0] != mask.shape:
                raise ValueError("where is a rank's own BitMask; pass the whole's mask from keep_mask")
            check_beside(data_name, x, where=bits)
            packed = rebuild_bitmask(bits.contiguous(), mask.shape)
            given[name] = packed.to_bool() if is_dtensor(x) else packed  # a piece starts inside a byte
            continue
        if name in BOUNDS and isinstance(mask, (int, np.integer, list, tuple)):
            given[name] = torch.tensor(fitted_bounds(mask), device="cpu").to(x.device, non_blocking=True)
        check_beside(data_name, x, **{name: given[name]})
    return given
