"""The layout of the default CPU generator's state."""

import ctypes

import torch


def set_initial_seed(number: int) -> None:
    """Change what `torch.initial_seed` says, and none of the numbers to come."""
    state = torch.get_rng_state()
    ctypes.c_uint64.from_address(state.data_ptr()).value = number
    torch.set_rng_state(state)
