"""The one check that needs a tensor's real memory."""

from collections.abc import Sequence

from torch import Tensor


def _span(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def check_storage(names: Sequence[str], tensors: Sequence[Tensor | None]) -> None:
    """Refuse a view whose storage has shrunk under it, as FSDP's freed parameters have."""
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is not None:
            span, held = _span(tensor), tensor.untyped_storage().nbytes()
            needed = (int(tensor.storage_offset()) + span) * tensor.itemsize
            if held < needed and span:
                raise ValueError(
                    f"{name} needs {needed} bytes of storage, but its storage holds {held}; "
                    "pass a tensor whose storage has not been freed or shrunk"
                )
