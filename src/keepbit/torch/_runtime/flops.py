"""What `FlopCounterMode` counts for keepbit's operators: their matrix products, as it does for PyTorch's."""

import sys
from collections.abc import Callable
from typing import Any

from keepbit.torch._private.modes import dispatch_modes


def teach_counters(operator: Any, count: Callable[..., int]) -> None:
    """Done at the call, because importing the counter loads Triton, and a counter copies its table early."""
    counting = sys.modules.get("torch.utils.flop_counter")
    if counting is None or operator in counting.flop_registry:
        return

    def formula(*arguments: Any, out_val: Any = None) -> int:
        return count(*arguments)

    counting.flop_registry[operator] = formula
    for mode in dispatch_modes():
        if isinstance(counter := getattr(mode, "counter", None), counting.FlopCounterMode):
            counter.flop_registry.setdefault(operator, formula)
