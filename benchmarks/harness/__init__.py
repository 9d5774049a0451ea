"""What every suite shares: timing in turns, counting memory, and tables with targets.

It needs only the standard library and PyTorch.
"""

from .agreement import check_agreement
from .figures import Figure, Target, at_least, at_most, duration, megabytes, times, under
from .memory import held_bytes, in_fresh_process, peak_growth, peak_resident_bytes, saved_bytes
from .report import Report, Skip, Table
from .timing import Race, race

__all__ = [
    "Figure",
    "Race",
    "Report",
    "Skip",
    "Table",
    "Target",
    "at_least",
    "at_most",
    "check_agreement",
    "duration",
    "held_bytes",
    "in_fresh_process",
    "megabytes",
    "peak_growth",
    "peak_resident_bytes",
    "race",
    "saved_bytes",
    "times",
    "under",
]
