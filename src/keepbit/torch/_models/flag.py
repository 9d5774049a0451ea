"""`training`, and a dropout layer's `p`, as a sampled module shows them.

Some modules drop only if they read the flag as True. They do so inside their own call, on the calling
thread, so the flag itself never changes and nothing is left to undo.
"""

import sys
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from keepbit.torch import _modes
from keepbit.torch._internals import runs_uncompiled
from keepbit.torch._models.blocks import traits, watches
from keepbit.torch._models.sampling_router import SamplingRouter


@runs_uncompiled
def _read(module: Any) -> bool:
    if module._keepbit_attributes["training"]:
        return True
    modes, choices = _modes.from_innermost(), watches.choices_of(module)
    if modes and isinstance(modes[0], SamplingRouter):
        router = modes[0]
        if router.module is module:
            is_on = router.choices[-1].needs_flag
        else:  # as in `dropout_p=self.dropout.p if self.dropout.training else 0.0`
            is_on = bool(choices) and choices[-1].is_dropout
        if is_on and router.follows_into_backward():
            return True
    elif choices and not is_dynamo_compiling() and traits.drops_by_flag(code := sys._getframe(1).f_code):
        for watch in choices:
            watch.trouble = f"{code.co_name} decides on a dropout outside the module's own calls"
    for watch in watches.watches_of(module):
        watch.read_flag_as_off = True
    return False


@runs_uncompiled
def _write(module: nn.Module, training: bool) -> None:
    module.__dict__["training"] = training


@runs_uncompiled
def _read_rate(layer: Any) -> Any:
    """A layer that was left out stays off where a chosen parent takes only its rate, as attention does."""
    modes = _modes.from_innermost()
    is_left_out = (
        len(watches.watches_of(layer)) > len(watches.choices_of(layer)) == 0
        and not layer._keepbit_attributes["training"]
    )
    return (
        0.0
        if is_left_out and modes and isinstance(modes[0], SamplingRouter)
        else layer._keepbit_attributes["p"]
    )


@runs_uncompiled
def _write_rate(layer: nn.Module, p: Any) -> None:
    layer.__dict__["p"] = p


# `__dict__` under another name: PyTorch 2.11's compiler takes `__dict__["p"]` for the property again.
ATTRIBUTES = vars(nn.Module)["__dict__"]
TRAINING, RATE = property(_read, _write), property(_read_rate, _write_rate)
