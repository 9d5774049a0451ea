"""The private names of PyTorch that the operators use. A test for each fails when it moves.

`_modes`, `_sdpa_layout`, `_operators/flops` and `_operators/recompute` each keep a few of their own.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _dispatch_tls_local_include_set, _len_torch_dispatch_stack
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx import _symbolic_trace
from torch.fx.traceback import get_current_meta
from torch.nn import Parameter
from torch.utils import _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

# What compile and export put in the place of a plain tensor.
TRACER_TYPES = (FakeTensor, FunctionalTensor)

NATIVE_LIBRARY = torch._C.__file__  # it links PyTorch's OpenMP

_guards: Any = torch._C._dynamo.guards
empty_on_cpu = _guards._empty_strided_cpu  # a quarter of `torch.empty`'s cost
forward_mode = forward_ad._set_fwd_grad_enabled
forward_mode_is_enabled = torch._C._is_fwd_grad_enabled
checkpoints_are_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
is_fx_symbolic_tracing = _symbolic_trace.is_fx_symbolic_tracing
is_transformed = torch._C._are_functorch_transforms_active
without_function_modes = torch._C.DisableTorchFunction
tree_leaves = _pytree.tree_leaves
one_transform_level = enable_single_level_autograd_function


def _all_keys_but(*names: str) -> int:
    mask = -1
    for name in names:
        mask &= ~DispatchKeySet(getattr(DispatchKey, name)).raw_repr()
    return mask


_UNUSUAL_KEYS = _all_keys_but(
    "CPU", "CUDA", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView", "BackendSelect"
)


def is_bare_call() -> bool:
    """Whether no tracer, dispatch mode, transform or forward mode needs to see this thread's operators."""
    return not (is_traced() or _dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS)


def is_exporting() -> bool:
    """Under the compiler of PyTorch 2.11, `torch.compiler.is_exporting` always says True."""
    return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_autograd_function() -> bool:
    """Whether the `forward` of one is running. That turns forward mode off, where `no_grad` does not."""
    return not (forward_mode_is_enabled() or torch.is_inference_mode_enabled())


def saved_tensor_hooks() -> Any:
    """The innermost pair, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks() is not None


def may_run_again() -> bool:
    """Whether a checkpoint may be running. Each is an autograd function, or has saved-tensor hooks."""
    return is_in_autograd_function() or has_saved_tensor_hooks()


def passes_to_compiler(function: Function) -> Function:
    """The compiler may trace through it, but never starts at it. It may start at what the function calls.

    Otherwise all models would share this function's budget of recompiles.
    """
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))
    return function


def runs_uncompiled(function: Function) -> Function:
    """The compiler may trace through it, but starts neither at it nor at anything that it calls."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def is_traced() -> bool:
    """By the compiler, forward mode or a dispatch mode. `signature_check` sees only some of the last."""
    return is_dynamo_compiling() or forward_ad._current_level >= 0 or _len_torch_dispatch_stack() > 0


def signature_check(tensor: Tensor) -> Callable[[Any], bool]:
    """The compiler's check of class, type, device, layout, `requires_grad` and the dispatcher's state."""
    return _guards.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def are_bare(tensors: Sequence[Tensor | None]) -> bool:
    """Whether each tensor's memory holds its values: it is no wrapper, negated view or zero tensor."""
    for tensor in tensors:
        if tensor is not None and (
            (type(tensor) is not Tensor and type(tensor) is not Parameter)
            or torch._C._dispatch_keys(tensor).raw_repr() & _UNUSUAL_KEYS
        ):
            return False
    return True


def autocast_state() -> tuple[Any, ...] | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    return tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
    )


def overrides_operators(kind: type[Any]) -> bool:
    """Whether a subclass of `Tensor` gives operators a meaning of its own."""
    hook = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    inherited = (Tensor.__torch_function__.__func__, torch._C._disabled_torch_function_impl)  # type: ignore[attr-defined]
    return hook not in inherited or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def may_recompute_anything() -> bool:
    """Whether the graph being traced may have a memory budget, its own or the global one."""
    from torch._functorch import config  # slow to import, and only a compiler asks

    annotations = get_current_meta().get("custom", {})
    budget = annotations.get("_region_activation_memory_budget", config.activation_memory_budget)
    # Without this setting, a region that is traced later may set the budget of the whole graph.
    regions_cover_all = getattr(config, "activation_memory_budget_require_full_coverage", True)
    return budget < 1 or config.aggressive_recomputation or not regions_cover_all


def register_tree(kind: type, field: str, static_field: str, rebuild: Callable[[Any, Any], Any]) -> None:
    """Let `vmap` and export look inside objects that have one tensor, and one tuple to describe it."""
    _pytree.register_pytree_node(
        kind,
        lambda node: ([getattr(node, field)], getattr(node, static_field)),
        lambda leaves, static: rebuild(next(iter(leaves)), tuple(static)),
        serialized_type_name=f"{kind.__module__}.{kind.__name__}",
        flatten_with_keys_fn=lambda node: (
            [(_pytree.GetAttrKey(field), getattr(node, field))],
            getattr(node, static_field),
        ),
    )


def is_pending_collective(tensor: Tensor) -> bool:
    """Whether it is a collective's result, which waits for that at its first use."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")  # slow to import
    return collectives is not None and isinstance(tensor, collectives.AsyncCollectiveTensor)


def broadcast(tensor: Tensor, source: int, mesh: Any, mesh_axis: int) -> Tensor:
    """A broadcast along one axis of a device mesh, in a form that the compiler can trace."""
    import torch.distributed._functional_collectives as collectives

    return collectives.wait_tensor(collectives.broadcast(tensor, source, (mesh, mesh_axis)))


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


@contextmanager
def below_autograd(grad_enabled: bool, forward_enabled: bool) -> Iterator[None]:
    """Skip this level's autograd. Outer `torch.func` levels still need the caller's modes."""
    with (
        torch.set_grad_enabled(grad_enabled),
        forward_mode(forward_enabled),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        yield
