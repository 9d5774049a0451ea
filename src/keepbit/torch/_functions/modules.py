"""The dropout modules."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from keepbit._contract.arrays import Axes
from keepbit._contract.scalars import as_tuple, check_flag, check_integer
from keepbit.torch._functions.channels import drop_path, dropout1d, dropout2d, dropout3d
from keepbit.torch._functions.dropout import dropout, namesake_probability


def _fx_leaf(forward: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    """`torch.fx` records a call of `torch.nn`'s modules, but would trace into these and fix `training`."""

    @functools.wraps(forward)
    def call(self: nn.Module, input: Any) -> Any:
        if (
            isinstance(input, fx.Proxy)
            and isinstance(input.tracer, fx.Tracer)
            and input.tracer.root is not self
        ):
            return input.tracer.create_proxy("call_module", input.tracer.path_of_module(self), (input,), {})
        return forward(self, input)

    return call


class Dropout(nn.Dropout):
    """`torch.nn.Dropout` at one bit an element. The mask is shared along `shared_axes`."""

    shared_axes: tuple[int, ...] = ()

    def __init__(self, p: float = 0.5, inplace: bool = False, *, shared_axes: Axes = ()) -> None:
        namesake_probability("p", p)
        super().__init__(p, inplace)
        self.shared_axes = tuple(
            check_integer("an axis in shared_axes", axis) for axis in as_tuple(shared_axes)
        )

    @_fx_leaf
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace, shared_axes=self.shared_axes)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", shared_axes={self.shared_axes}" if self.shared_axes else "")


class Dropout1d(nn.Dropout1d):
    """`torch.nn.Dropout1d` at one bit a channel."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        namesake_probability("p", p)
        super().__init__(p, inplace)

    @_fx_leaf
    def forward(self, input: Tensor) -> Tensor:
        return dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(nn.Dropout2d):
    """`torch.nn.Dropout2d` at one bit a channel."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        namesake_probability("p", p)
        super().__init__(p, inplace)

    @_fx_leaf
    def forward(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(nn.Dropout3d):
    """`torch.nn.Dropout3d` at one bit a channel."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        namesake_probability("p", p)
        super().__init__(p, inplace)

    @_fx_leaf
    def forward(self, input: Tensor) -> Tensor:
        return dropout3d(input, self.p, self.training, self.inplace)


class DropPath(nn.Module):
    """Stochastic depth: in training, drops whole samples with chance `p`. See `drop_path`."""

    def __init__(self, p: float = 0.0, scale_by_keep: bool = True) -> None:
        super().__init__()
        self.p = namesake_probability("p", p)
        self.scale_by_keep = check_flag("scale_by_keep", scale_by_keep)

    @_fx_leaf
    def forward(self, input: Tensor) -> Tensor:
        return drop_path(input, self.p, self.training, scale_by_keep=self.scale_by_keep)

    def extra_repr(self) -> str:
        return f"p={self.p}, scale_by_keep={self.scale_by_keep}"
