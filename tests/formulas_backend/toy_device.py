"""A device of PyTorch's own kind, written in Python, which has only the types that Apple's GPUs have.

Its memory is the host's, and each operator is the CPU's. A process that imports this keeps it for good.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tests.formulas_backend.apple_types import check_types


class Module(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("toy", Module())
TOY, HOST = torch.device("toy", 0), torch.device("cpu")
aten, _CPU = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = {aten.as_strided, aten.view, aten._reshape_alias, aten.unfold, aten.set_}
reads = []  # each time that the host has waited for the device


def _share(tensor, source):
    memory = source.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    alias.owner = memory
    layout = source.storage_offset(), source.shape, source.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, alias, *layout)


def _on_host(value):
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return (
            _share(torch.empty(0, dtype=value.dtype), value)
            if value.numel()
            else torch.empty(value.shape, dtype=value.dtype)
        )
    return HOST if isinstance(value, torch.device) else value


def _run(operator, *args, **kwargs):
    if operator.overloadpacket in _VIEWS:
        return operator.redispatch(_CPU, *args, **kwargs)
    given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    check_types(operator, [each for each in given if not each.is_cpu])
    if operator is aten._local_scalar_dense.default or (
        operator is aten._copy_from.default and args[1].is_cpu
    ):
        reads.append(operator)
    if operator is aten._copy_from.default:
        _on_host(args[1]).copy_(_on_host(args[0]))
        return args[1]
    assert not any(each.is_cpu and each.ndim for each in given), f"{operator} mixes two devices"
    on_host = {id(each): _on_host(each) for each in given}
    originals = {id(on_host[id(each)]): each for each in given}

    def on_toy(value):
        if not isinstance(value, torch.Tensor):
            return value
        check_types(operator, value)
        if (original := originals.get(id(value))) is None:
            return _share(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
        return original if original.shape == value.shape else _share(original, value)  # an `out=` may grow

    args, kwargs = tree_map(
        lambda each: on_host[id(each)] if id(each) in on_host else _on_host(each), (args, kwargs)
    )
    # The dispatcher has made numbers of some 0-d tensors, so the overload is chosen again.
    return tree_map(on_toy, operator.overloadpacket(*args, **kwargs))


_LIBRARY = torch.library.Library("_", "IMPL")
_LIBRARY.fallback(_run, "PrivateUse1")
_LIBRARY.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
