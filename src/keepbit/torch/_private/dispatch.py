"""What the dispatcher would do with a call, and so whether keepbit may go round it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _dispatch_tls_local_include_set, _len_torch_dispatch_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

# What compile and export put in the place of a plain tensor.
TRACER_TYPES = (FakeTensor, FunctionalTensor)

FUSED_RECURRENT_OPERATORS = ("_cudnn_rnn", "miopen_rnn")  # which draw their masks inside

NATIVE_LIBRARY = torch._C.__file__  # it links PyTorch's OpenMP

_guards: Any = torch._C._dynamo.guards
empty_on_cpu = _guards._empty_strided_cpu  # a quarter of `torch.empty`'s cost
assert_on_device = torch._assert_async
attention_backend_for = torch._fused_sdp_choice
parse_schema = torch._C.parse_schema
is_autocasting = torch._C._is_any_autocast_enabled
is_transformed = torch._C._are_functorch_transforms_active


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


def is_traced() -> bool:
    """By the compiler, forward mode or a dispatch mode. `kind_check` sees only some of the last."""
    return is_dynamo_compiling() or forward_ad._current_level >= 0 or _len_torch_dispatch_stack() > 0


def kind_check(tensor: Tensor) -> Callable[[Any], bool]:
    """The compiler's check of class, type, device, rank, `requires_grad` and the dispatcher's state."""
    any_sizes = [[None] * tensor.ndim]
    return _guards.TensorGuards(tensor, dynamic_dims_sizes=any_sizes, dynamic_dims_strides=any_sizes).check


def are_bare(tensors: Sequence[Tensor | None]) -> bool:
    """Whether each tensor's memory holds its values: it is no wrapper, negated view or zero tensor."""
    for tensor in tensors:
        if tensor is not None and (
            (type(tensor) is not Tensor and type(tensor) is not Parameter)
            or torch._C._dispatch_keys(tensor).raw_repr() & _UNUSUAL_KEYS
        ):
            return False
    return True


def signatures_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """As `kind_check`, of shapes and strides too."""
    if len(set(map(id, tensors))) < len(tensors):  # One check of them all refuses a tensor that comes twice.
        checks = [signatures_check([each]) for each in tensors]
        return lambda *given: all(map(operator.call, checks, given))
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def overrides_operators(kind: type[Any]) -> bool:
    """Whether a subclass of `Tensor` gives operators a meaning of its own."""
    hook = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    inherited = (Tensor.__torch_function__.__func__, torch._C._disabled_torch_function_impl)  # type: ignore[attr-defined]
    return hook not in inherited or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
