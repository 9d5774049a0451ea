"""Autograd's state, and a node that records one level alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

forward_mode = forward_ad._set_fwd_grad_enabled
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


@contextmanager
def below_autograd(grad_enabled: bool, forward_enabled: bool) -> Iterator[None]:
    """Skip this level's autograd. Outer `torch.func` levels still need the caller's modes."""
    with (
        torch.set_grad_enabled(grad_enabled),
        forward_mode(forward_enabled),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        yield


def count_of_writes(tensor: torch.Tensor) -> int:
    return tensor._version
