"""The modules whose dropout calls are known, and so are served without the cost of a function mode."""

from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from keepbit.torch._functions.dropout import dropout
from keepbit.torch._patching.memory import dropped_copies
from keepbit.torch._patching.roles import Role, may_drop
from keepbit.torch._patching.routing import calls, devices, lora
from keepbit.torch._patching.routing.calls import Args, Kwargs
from keepbit.torch._private.compiler import runs_uncompiled, with_globals
from keepbit.torch._private.modules import any_is_hooked, children_of

_DROPOUT_FORWARD, _ATTENTION_FORWARD = nn.Dropout.forward, nn.MultiheadAttention.forward
_SEQUENTIAL_FORWARD, _ACTIVATIONS = nn.Sequential.forward, (None, F.relu, F.gelu)
_TRANSFORMER_FORWARDS = {
    kind: kind.forward for kind in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
}
_NEVER_DROP = frozenset(  # by id, since a patched class hashes in Python
    id(kind)
    for kind in (*vars(nn).values(), nn.modules.linear.NonDynamicallyQuantizableLinear)
    if isinstance(kind, type) and issubclass(kind, nn.Module) and not may_drop(kind)
)

_attend = with_globals(
    _ATTENTION_FORWARD,
    F=SimpleNamespace(**vars(F) | {"multi_head_attention_forward": calls.MULTI_HEAD.stand_in}),
)


@runs_uncompiled
def _drop(self: nn.Dropout, input: Tensor) -> Tensor:
    if not isinstance(input, Tensor) or devices.obstacle(input):
        return F.dropout(input, self.p, True, self.inplace)
    dropped_copies.note(input)
    return dropout(input, self.p, True, bool(self.inplace))


def find(
    module: Any, role: Role, method: Callable[..., Any], args: Args, kwargs: Kwargs, traced: bool
) -> tuple[Callable[..., Any], Collection[nn.Module]] | None:
    """What to call in the place of `method`, and the modules that it may call."""
    if method is _DROPOUT_FORWARD and F.dropout is calls.DROPOUT.function:
        return _drop, ()
    if lora.is_layer(module) and len(args) == 2 and not kwargs and lora.is_fusable(module, method):
        return lora.fused_forward, lora.other_parts(module)
    if traced:  # The compiler leaves nothing of a mode's cost.
        return None
    if method is _ATTENTION_FORWARD and F.multi_head_attention_forward is calls.MULTI_HEAD.function:
        method = _attend if module.dropout > 0 or role.serves_all_attention else method
    elif method is _TRANSFORMER_FORWARDS.get(role.stock):
        if module.__dict__.get("activation") not in _ACTIVATIONS:
            return None
    elif method is not _SEQUENTIAL_FORWARD:
        return None
    return method, children_of(module).values()


def any_needs_mode(children: Collection[nn.Module]) -> bool:
    """Whether a call to one of them may drop, and leave that to its caller's mode."""
    for child in children:
        kind: Any = type(child)
        if id(kind) not in _NEVER_DROP and not (
            hasattr(kind, "_keepbit_role") and kind._keepbit_role.patched
        ):
            return True
    return any_is_hooked(children)
