"""Opens the patched models that earlier releases pickled, which name three files below this one."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from keepbit.torch._patching import _CoveredForward as CoveredForward
from keepbit.torch._patching import _restore_patched as restore  # noqa: F401
from keepbit.torch._patching.classes.subclasses import change_role
from keepbit.torch._patching.roles import stock_class

sys.modules.update(
    {f"{__name__}.{name}": sys.modules[__name__] for name in ("entries", "forward", "subclasses")}
)

_REPLICATE = "_replicate_for_data_parallel"


class PatchedForward(CoveredForward):
    """Version 0.1.0's `forward`. It takes itself out of its module as that loads, and patches the module."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        module: nn.Module = state["module"]
        self.replaced: Callable[..., Any] | None = state["replaced"]
        own = self.replaced or MethodType(stock_class(module).forward, module)
        # Another library's wrapper may hold this object, and goes on calling it.
        self.module, self.__wrapped__, self.patched = module, own, state["patched"]
        if _REPLICATE in vars(module):
            self._leave()
        else:  # The module's state comes next, and pickle looks this up on the instance.
            vars(module)["__setstate__"] = functools.partial(
                self._load_module, vars(module).get("__setstate__")
            )

    def __reduce__(self) -> Any:
        return CoveredForward, (self.module, self.__wrapped__)

    def replicate(self) -> None:
        """Never called: a pickle only looks it up."""

    def _load_module(self, earlier: Callable[[Any], None] | None, state: Any) -> None:
        vars(self.module).pop("__setstate__", None)
        (earlier or self.module.__setstate__)(state)
        self._leave()

    def _leave(self) -> None:
        attributes = vars(self.module)
        if getattr(attributes.get(_REPLICATE), "__self__", None) is not self:
            return  # A later `patch` took its place.
        del attributes[_REPLICATE]
        if attributes.get("forward") is self and self.replaced is None:
            del attributes["forward"]
        elif attributes.get("forward") is self:
            attributes["forward"] = self.replaced
        change_role(self.module, patched=self.patched)
