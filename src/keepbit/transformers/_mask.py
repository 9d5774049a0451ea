"""The mask that a model carries from the mask function to its attention layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keepbit._contract.bitmask import BitMask, rebuild_bitmask
from keepbit.torch._private.autograd import count_of_writes
from keepbit.transformers._ranges import Range


class CompactMask:
    """Stands for the additive mask of "eager", `(B, 1, Q, K)`, and holds a range of keys for each query.

    Some models slice their mask, add to it or edit it, and some have attention of their own. So any use as a
    tensor is a use of that very tensor, which is then made. It is no subclass of `Tensor`, so that the
    compiler can trace its making.
    """

    ndim = 4

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        seen: Range,
        where: Tensor | BitMask | None,
        hides_nothing: bool = False,
    ) -> None:
        self._shape, self.dtype, self.device = shape, dtype, seen.start.device
        self.seen = seen
        self.holes = where  # false where a key inside the range is hidden
        self.hides_nothing = hides_nothing
        self.stock: tuple[str, Tensor | None] | None = None  # another attention to call, and its mask
        self._dense: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self._shape[dim]

    def contiguous(self) -> "CompactMask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """It stays compact when it only moves, as it does between the devices of a split model."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype != self.dtype or kwargs.get("copy") or self.may_be_edited():
            return self.dense().to(*args, **kwargs)
        if like.device == self.device:
            return self
        holes = self.holes
        if isinstance(holes, BitMask):
            holes = rebuild_bitmask(holes.bits.to(like.device), holes.shape)
        elif holes is not None:
            holes = holes.to(like.device)
        seen = Range(self.seen.start.to(like.device), self.seen.end.to(like.device))
        moved = CompactMask(self._shape, self.dtype, seen, holes, self.hides_nothing)
        if self.stock is not None:
            name, mask = self.stock
            moved.stock = name, None if mask is None else mask.to(like.device)
        return moved

    def dense(self) -> Tensor:
        if self._dense is None:
            keys = torch.arange(self._shape[-1], device=self.device)
            visible = (keys >= self.seen.start[:, None, :, None]) & (keys < self.seen.end[:, None, :, None])
            if self.holes is not None:
                visible = visible & (self.holes.to_bool() if isinstance(self.holes, BitMask) else self.holes)
            zeros = torch.zeros(self._shape, dtype=self.dtype, device=self.device)
            self._dense = torch.where(visible, zeros, torch.finfo(self.dtype).min)
        return self._dense

    def may_be_edited(self) -> bool:
        """Whether only the tensor can be trusted. Reading it must not change what a checkpoint replays."""
        if self._dense is None:
            return False
        return (
            torch.compiler.is_dynamo_compiling()
            or self._dense.is_inference()
            or count_of_writes(self._dense) > 0
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"keepbit's attention mask has no attribute {name!r}")
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*_as_tensors(args), **_as_tensors(kwargs or {}))

    def __repr__(self) -> str:
        return f"CompactMask(shape={self._shape}, dtype={self.dtype})"


def _as_tensors(value: Any) -> Any:
    if isinstance(value, CompactMask):
        return value.dense()
    if type(value) in (tuple, list):
        return type(value)(_as_tensors(each) for each in value)
    if type(value) is dict:
        return {name: _as_tensors(each) for name, each in value.items()}
    return value


def _on_dense(name: str) -> Callable[..., Any]:
    def method(self: CompactMask, *args: Any) -> Any:
        return getattr(self.dense(), name)(*_as_tensors(args))

    return method


# Python looks operators up on the class, never through `__getattr__`.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "bool", "len", "getitem", "setitem")
for _name in (*_OTHERS, *(side + name for name in _ARITHMETIC for side in ("", "r", "i"))):
    setattr(CompactMask, f"__{_name}__", _on_dense(f"__{_name}__"))
