"""`training`, as a sampled module shows it.

Some modules drop only if they read it as True. They do so inside their own call, on the calling thread, so
the flag itself never changes and nothing is left to undo.
"""

import sys

from torch import nn
from torch.compiler import is_dynamo_compiling

from keepbit.torch import _modes
from keepbit.torch._internals import runs_uncompiled
from keepbit.torch._models.sampling import traits, watches
from keepbit.torch._models.sampling.router import SamplingRouter


@runs_uncompiled
def _read(module: nn.Module) -> bool:
    if module.__dict__["training"]:
        return True
    modes, choices = _modes.from_innermost(), watches.choices_of(module)
    if modes and isinstance(modes[0], SamplingRouter):
        router = modes[0]
        if router.module is module and router.choices[-1].needs_flag and router.follows_into_backward():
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


TRAINING = property(_read, _write)
