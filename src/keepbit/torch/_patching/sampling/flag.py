"""`training`, and a dropout layer's `p`, as a sampled module shows them.

Some modules drop only if they read the flag as True. They do so inside their own call, on the calling
thread, so the flag itself never changes and nothing is left to undo.
"""

from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from keepbit.torch._functions import observers
from keepbit.torch._patching import watches
from keepbit.torch._patching.sampling.router import SamplingRouter
from keepbit.torch._private.compiler import runs_uncompiled
from keepbit.torch._private.stack import is_asked_by


@runs_uncompiled
def _read(module: Any) -> bool:
    if module._keepbit_attributes["training"]:
        return True
    modes, choices = observers.from_innermost(), watches.choices_of(module)
    if modes and isinstance(modes[0], SamplingRouter) and modes[0].shows_flag(module):
        return True
    is_in_own_call = bool(modes) and modes[0].module is module
    for watch in () if is_in_own_call or is_dynamo_compiling() else choices:
        for method in watch.traits.deciders:
            if is_asked_by(method):
                watch.trouble = f"{method.__name__} decides on a dropout outside the module's own calls"
    for watch in watches.watches_of(module):
        watch.read_flag_as_off = True
    return False


@runs_uncompiled
def _write(module: nn.Module, training: bool) -> None:
    module.__dict__["training"] = training


@runs_uncompiled
def _read_rate(layer: Any) -> Any:
    """A layer that was left out stays off where a chosen parent takes only its rate, as attention does."""
    modes = observers.from_innermost()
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
