"""Autograd's state, and a node that records one level alone."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch._functorch.utils import enable_single_level_autograd_function

below_autograd = torch._C._AutoDispatchBelowAutograd
forward_mode_is_enabled = torch._C._is_fwd_grad_enabled
checkpoints_are_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks
one_transform_level = enable_single_level_autograd_function


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_autograd_function() -> bool:
    """Whether the `forward` of one is running. That turns forward mode off, where `no_grad` does not."""
    return not (forward_mode_is_enabled() or torch.is_inference_mode_enabled())


def saved_tensor_hooks() -> Any:
    """The innermost pair, or None."""
    return _top_hooks(True)


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks() is not None


def may_run_again() -> bool:
    """Whether a checkpoint may be running. Each is an autograd function, or has saved-tensor hooks."""
    return _top_hooks(True) is not None or (not forward_mode_is_enabled() and is_in_autograd_function())


class OneLevelFunction(torch.autograd.function._SingleLevelFunction):
    """A `Function` that, like a C++ operator's autograd step, records the current level alone."""

    apply: ClassVar[Callable[..., Any]]  # inherited from C++, whose stub lacks it
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @classmethod
    def named(cls, name: str) -> Any:
        """A subclass whose graph nodes carry the name, and enter `backward` with no Python frame between."""
        function: Any = type(name, (cls,), {})
        function._backward_cls.apply = cls.backward
        return function

    @classmethod
    def node_type(cls) -> type:
        return cls._backward_cls


class Modes(NamedTuple):
    """Whether each kind of gradient is on."""

    backward: bool
    forward: bool

    @classmethod
    def now(cls) -> "Modes":
        return cls(torch.is_grad_enabled(), forward_mode_is_enabled())

    def _set(self) -> None:
        torch.set_grad_enabled(self.backward)
        torch._C._set_fwd_grad_enabled(self.forward)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A `contextmanager` that an interrupt abandoned would turn gradients off later, as it was freed."""
        before = Modes.now()
        try:
            self._set()
            return function(*arguments)
        finally:
            before._set()


def count_of_writes(tensor: torch.Tensor) -> int:
    return tensor._version
