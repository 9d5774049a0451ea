"""The masks of softmax and attention, as NumPy arrays."""

from typing import Any

import numpy as np

from keepbit._contract.bitmask import BitMask
from keepbit._contract.masks import BOUNDS, fitted_bounds
from keepbit._numpy.arrays import as_input


def _as_mask(name: str, value: Any) -> Any:
    if name == "where" and isinstance(value, BitMask):
        return BitMask(np.ascontiguousarray(value.bits), value.shape)
    return as_input(name, fitted_bounds(value) if name in BOUNDS else value)


def given_masks(**masks: Any) -> dict[str, Any]:
    return {name: _as_mask(name, value) for name, value in masks.items() if value is not None}
