"""The object that `patch` puts in a module's `forward`.

Pickles of patched models name this file, `PatchedForward`, its `replicate` and the three keys of its state.
They must load for ever, so none of those may move or change its meaning.
"""

import inspect
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

import torch
from torch import nn

from keepbit.torch._models import lora
from keepbit.torch._models.module_state import is_hooked
from keepbit.torch._models.routing import Router, Sampling, current_router, run_under

# DataParallel copies a module's attributes to each replica, and our `forward` would go on calling the
# original. So we override this method of nn.Module too. It also leads to our `forward` once another
# library has wrapped that.
_REPLICATE = "_replicate_for_data_parallel"


class PatchedForward:
    """Calls the module's own `forward`, with its dropout routed to keepbit."""

    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None, patched: bool) -> None:
        self.module = module
        self.replaced = replaced  # a `forward` that was set on the instance, as Accelerate's hooks are
        self.patched = patched
        self.sampling: Sampling | None = None
        lora.study(type(module))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, forward = self.module, self._call_own
        if not self.patched and self.sampling is None:
            return forward(*args, **kwargs)
        if not module.training and self.sampling is None:
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                lora.warn_of_unpatched_children(module, is_patched)
            # Any function mode turns off the fast path of torch.nn's transformers, and so changes bits.
            return (
                forward(*args, **kwargs)
                if current_router() is None
                else run_under(None, forward, args, kwargs)
            )
        if lora.is_layer(module) and len(args) == 1 and not kwargs and not lora.obstacle(module, own_forward):
            router = Router(self)
            router.guard_checkpoints()
            needs_mode = not all(map(_needs_no_mode, lora.other_parts(module)))
            return run_under(router if needs_mode else None, lora.fused_forward, (module, *args), kwargs)
        return Router(self).run(forward, args, kwargs)

    def _call_own(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        # Looked up at each call, since lazy modules, parametrizations and FSDP2 change a module's class.
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return MethodType(type(self.module).forward, self.module) if self.replaced is None else self.replaced

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __name__(self) -> str:
        return "forward"

    @property
    def __code__(self) -> CodeType:
        """For `torch.export`, which reads the file and line."""
        return type(self.module).forward.__code__

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "replaced": self.replaced, "patched": self.patched}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module, self.replaced, self.patched = state["module"], state["replaced"], state["patched"]
        self.sampling = None
        lora.study(type(self.module))

    def replicate(self) -> nn.Module:
        replica: nn.Module = getattr(type(self.module), _REPLICATE)(self.module)
        twin = PatchedForward(replica, self.replaced, self.patched)
        twin.sampling = self.sampling
        vars(replica)[_REPLICATE] = twin.replicate
        if vars(replica).get("forward") is self:
            vars(replica)["forward"] = twin
        return replica

    def remove_if_idle(self) -> None:
        """Give the module its own `forward` back. Inside another library's wrapper, this stays, inert."""
        if self.patched or self.sampling is not None or installed(self.module) is not self:
            return
        attributes = vars(self.module)
        del attributes[_REPLICATE]
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self.replaced is not None:
                attributes["forward"] = self.replaced


def installed(module: nn.Module) -> PatchedForward | None:
    forward = getattr(vars(module).get(_REPLICATE), "__self__", None)
    return forward if isinstance(forward, PatchedForward) else None


def is_patched(module: nn.Module) -> bool:
    forward = installed(module)
    return forward is not None and forward.patched


def install(module: nn.Module) -> PatchedForward:
    """The module's `PatchedForward`. A new one does nothing until it is patched or sampling."""
    attributes = vars(module)
    current, old = attributes.get("forward"), installed(module)
    if old is not None:
        if current is not None and inspect.unwrap(current, stop=lambda inner: inner is old) is old:
            return old
        old.patched = False
    forward = PatchedForward(module, current, patched=False)
    attributes.update({"forward": forward, _REPLICATE: forward.replicate})
    return forward


def own_forward(module: nn.Module) -> bool:
    """Whether the module runs its class's `forward`, wrapped by nothing but `patch`."""
    forward = module.forward
    if isinstance(forward, PatchedForward):
        return forward.replaced is None and forward.sampling is None
    return "forward" not in vars(module)


def _needs_no_mode(module: nn.Module) -> bool:
    """Whether a call to the module drops nothing, or routes its own dropout."""
    if is_hooked(module):
        return False
    return own_forward(module) if type(module) is nn.Linear else isinstance(module.forward, PatchedForward)
