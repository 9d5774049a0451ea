"""What `FlopCounterMode` counts for keepbit's operators: their matrix products, as it does for PyTorch's."""

import sys
from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def teach_counters(operator: Any, count: Callable[..., int]) -> None:
    """Done at the call, because importing the counter loads Triton, and a counter copies its table early."""
    counting = sys.modules.get("torch.utils.flop_counter")
    if counting is None or operator in counting.flop_registry:
        return

    def formula(*arguments: Any, out_val: Any = None) -> int:
        return count(*arguments)

    counting.flop_registry[operator] = formula
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", None), counting.FlopCounterMode):
            counter.flop_registry.setdefault(operator, formula)
