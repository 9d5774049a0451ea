"""What the PyTorch front end asks of a back end.

A back end gets checked arguments and outputs that its caller allocated, and trusts them. Tensors are
plain, dense, on one device, with any strides; they may be empty. `where`, `bias`, `residual` and
`lengths` (in its aligned shape) broadcast to the data. An output overlaps nothing, except that dropout's
`out` may be `x` itself. `bits` is contiguous uint8. A seed is an int in [0, 2**64) or a 0-d int64 tensor
on the data's device.
"""

import functools
import importlib
import os
from typing import Protocol, cast

from torch import Tensor

from keepbit._contract.arrays import Shape
from keepbit._contract.attention import AttentionOptions
from keepbit._contract.dropout import MaskBox
from keepbit._contract.softmax import SoftmaxOptions


class Backend(Protocol):
    def keep_mask(self, bits: Tensor, box: MaskBox, p: float, seed: int | Tensor) -> None:
        """Fill `bits`, for any `p` in [0, 1]."""

    def dropout(
        self,
        x: Tensor,
        out: Tensor,
        bits: Tensor | None,
        box: MaskBox,
        p: float,
        seed: int | Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> None:
        """Set `out`, of the promoted type, to `residual + dropout(x + bias)`, and fill `bits` if given."""

    def apply_mask(self, x: Tensor, out: Tensor, bits: Tensor, mask_shape: Shape, p: float) -> None:
        """Dropout with a given mask."""

    def softmax(
        self,
        x: Tensor,
        out: Tensor,
        where: Tensor | None,
        lengths: Tensor | None,
        bias: Tensor | None,
        options: SoftmaxOptions,
        log: bool,
    ) -> None:
        """Masked softmax, or its log form."""

    def softmax_backward(
        self, dy: Tensor, y: Tensor, out: Tensor, options: SoftmaxOptions, log: bool
    ) -> None:
        """Set `out` to the gradient of `x`. With `scale=1` that is the gradient of the broadcast `bias`."""

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        where: Tensor | None,
        lengths: Tensor | None,
        bias: Tensor | None,
        options: AttentionOptions,
        seed: int | Tensor,
        out: Tensor,
        stats: Tensor,
    ) -> None:
        """Fill `out`, and `stats`: contiguous `(..., H, Q, 2)` in the compute type, for backward alone."""

    def attention_backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        where: Tensor | None,
        lengths: Tensor | None,
        bias: Tensor | None,
        options: AttentionOptions,
        seed: int | Tensor,
        out: Tensor,
        stats: Tensor,
        dy: Tensor,
        gradients: tuple[Tensor, Tensor, Tensor, Tensor | None],
    ) -> None:
        """Fill `(dq, dk, dv, dbias)`, each of its input's shape and type. `dbias` is None unless wanted."""


def _triton_backend() -> Backend:
    try:
        return cast(Backend, importlib.import_module("keepbit._gpu"))
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ImportError(
            "keepbit's GPU kernels need Triton, which is missing; run `pip install 'keepbit[gpu]'`"
        ) from error


@functools.cache
def backend_for(on_cuda: bool) -> Backend:
    """The back end for CUDA or for CPU tensors. It is imported, and the environment read, on first use."""
    choice = os.environ.get("KEEPBIT_BACKEND", "")
    if choice not in ("", "triton"):
        raise ValueError(f"KEEPBIT_BACKEND is {choice!r}; set it to 'triton', or leave it unset")
    if on_cuda:
        return _triton_backend()
    if not choice:
        return cast(Backend, importlib.import_module("keepbit.torch._cpu"))
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            "KEEPBIT_BACKEND is 'triton', but only Triton's interpreter can run CPU tensors; "
            "set TRITON_INTERPRET=1 too"
        )
    return _triton_backend()
