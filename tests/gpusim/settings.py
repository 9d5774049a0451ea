"""Which device is simulated, and what it does wherever PTX leaves it a choice."""

import os
from typing import NamedTuple

_SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227}


class Settings(NamedTuple):
    capability: int = 80
    shared_kb: int = 0  # the most that a block may have; 0 is the device's own limit
    reverse: int = 0  # run blocks and warps last to first, and use another poison
    fuse: int = 0  # contract a product and a sum that name no rounding, as ptxas may
    skew: int = 0  # units in the last place to add to each inexact `.approx` or `div.full` result
    races: int = 1  # fail when warps conflict in shared memory between two barriers
    idle: int = 0  # return from each launch at once, to time the host
    max_steps: int = 10**8  # of one warp, so that an endless loop fails

    @property
    def shared_bytes(self) -> int:
        return 1024 * (self.shared_kb or _SHARED_KB[self.capability])


def from_environment() -> Settings:
    """As in `GPUSIM="capability=90 reverse=1"`."""
    pairs = (each.split("=") for each in os.environ.get("GPUSIM", "").split())
    return Settings(**{name: int(value) for name, value in pairs})
