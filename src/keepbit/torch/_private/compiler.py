"""The compiler and the tracers: what they are doing, and which functions they start at."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.fx import _symbolic_trace
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.traceback import get_current_meta
from torch.utils.checkpoint import CheckpointPolicy

Function = TypeVar("Function", bound=Callable[..., Any])

TRACED_CHECKPOINT = tag_activation_checkpoint  # what the compiler calls in the place of `checkpoint`

assume = torch._check  # tells the compiler something of a size that depends on data
COMPILER_MARKS = "_torchdynamo"  # starts the name of each attribute that it sets on a function

is_fx_symbolic_tracing = _symbolic_trace.is_fx_symbolic_tracing


def is_exporting() -> bool:
    """Under the compiler of PyTorch 2.11, `torch.compiler.is_exporting` always says True."""
    return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()


def exports_plainly() -> bool:
    """Whether the graph being traced, for ONNX or TorchScript, can hold only PyTorch's own operators."""
    return torch.onnx.is_in_onnx_export() or torch.jit.is_tracing()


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


def constant_when_traced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def with_globals(function: Any, **replaced: Any) -> Any:
    """A twin of the function, for which some global names mean something else."""
    # Without `__name__`, or the compiler would look the globals up in the real module.
    scope = {name: value for name, value in function.__globals__.items() if name != "__name__"} | replaced
    twin = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def stance_restorer() -> Callable[[], Any]:
    """Undoes any later `torch.compiler.set_stance`."""
    from torch._dynamo import eval_frame

    stance = eval_frame._stance
    return lambda: eval_frame._set_stance(stance)


def traced_node(tensor: Tensor) -> fx.Node | None:
    """The tensor's node in the graph of both passes, while the compiler traces that."""
    mode = get_proxy_mode()
    slot: Any = mode and get_proxy_slot(mb_unwrap_functional_tensor(tensor), mode.tracer, None)
    return slot.proxy.node if slot else None


def is_of_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def has_backward(graph: fx.Graph) -> bool:
    return any(each.name.startswith("tangents") for each in graph.find_nodes(op="placeholder"))


def is_checkpointed(node: fx.Node) -> bool:
    return "recompute" in node.meta


def mark_to_recompute(node: fx.Node) -> None:
    node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


def may_recompute_anything() -> bool:
    """Whether the graph being traced may have a memory budget, its own or the global one."""
    from torch._functorch import config  # slow to import, and only a compiler asks

    annotations = get_current_meta().get("custom", {})
    budget = annotations.get("_region_activation_memory_budget", config.activation_memory_budget)
    # Without this setting, a region that is traced later may set the budget of the whole graph.
    regions_cover_all = getattr(config, "activation_memory_budget_require_full_coverage", True)
    return budget < 1 or config.aggressive_recomputation or not regions_cover_all
