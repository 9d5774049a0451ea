"""PyTorch's functions that drop: where each takes its options, and what stands in for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from keepbit.torch._arguments.seeds import Seed
from keepbit.torch._arguments.tensors import uncovered
from keepbit.torch._functions.channels import dropout1d, dropout2d, dropout3d
from keepbit.torch._functions.dropout import dropout
from keepbit.torch._functions.sdpa import scaled_dot_product_attention, uncovered_attention
from keepbit.torch._patching.memory import dropped_copies, writes
from keepbit.torch._patching.routing import devices
from keepbit.torch._private.compiler import runs_uncompiled, with_globals

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Option(NamedTuple):
    """One argument, which a caller may give by position, by name or not at all."""

    position: int
    name: str
    default: Any = None

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        return args[self.position] if self.position < len(args) else kwargs.get(self.name, self.default)

    def replace(self, args: Args, kwargs: Kwargs, value: Any) -> tuple[Args, Kwargs]:
        if self.position < len(args):
            return (*args[: self.position], value, *args[self.position + 1 :]), kwargs
        return args, {**kwargs, self.name: value}


class Dropper(NamedTuple):
    function: Callable[..., Any]
    stand_in: Callable[..., Any] | None
    training: Option | None = Option(2, "training", True)
    p: Option = Option(1, "p", 0.5)
    data: Option = Option(0, "input")

    def is_training(self, args: Args, kwargs: Kwargs) -> bool:
        return self.training is None or self.training.read(args, kwargs)

    def drops(self, args: Args, kwargs: Kwargs) -> bool:
        # The compiler refuses `bool` of a symbolic rate.
        return self.is_training(args, kwargs) and self.p.read(args, kwargs) > 0

    def obstacle(self, args: Args, kwargs: Kwargs, is_seeded: bool = False) -> str:
        """Why this call stays PyTorch's; empty if it need not."""
        data = self.data.read(args, kwargs)
        if self.stand_in is None:
            return "keepbit has no such operator"
        if not isinstance(data, Tensor):
            return f"the input is a {type(data).__name__}"
        if self is _ATTENTION and not data.is_cpu:
            return f"attention on {data.device.type} stays with PyTorch's fused kernels"
        # To seed PyTorch's own dropout takes longer than a launch, and breaks a compiled graph.
        return devices.obstacle(data, any_size=is_seeded) if self.data.name == "input" else ""

    @runs_uncompiled
    def serve(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make the call through keepbit, unless it has an obstacle."""
        if self.stand_in is None or self.obstacle(args, kwargs, kwargs.get("seed") is not None):
            return self.function(*args, **kwargs)
        if self.data.name == "input":
            dropped_copies.note(self.data.read(args, kwargs))
        return self.stand_in(*args, **kwargs)

    def has_kernel(self, args: Args, kwargs: Kwargs, is_seeded: bool) -> bool:
        """Whether the stand-in would serve the call itself, and not hand it back to PyTorch."""
        if self.obstacle(args, kwargs, is_seeded):
            return False
        if self is _ATTENTION:
            return uncovered_attention(*[option.read(args, kwargs) for option in _ATTENTION_OPERANDS]) is None
        return uncovered("input", self.data.read(args, kwargs)) is None


def _native_dropout(input: Tensor, p: float, train: bool, seed: Seed | None = None) -> Tensor:
    return dropout(input, p, train, seed=seed)


def _native_dropout_(input: Tensor, p: float, train: bool, seed: Seed | None = None) -> Tensor:
    return dropout(input, p, train, inplace=True, seed=seed)


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """With dropout on the CPU, PyTorch's backward would have kept copies of these three."""
    return writes.forbid(scaled_dot_product_attention(query, key, value, *args, **kwargs), query, key, value)


_TRAIN = Option(2, "train")
_OFF_BY_DEFAULT = Option(2, "training", False)
_QUERY = Option(0, "query")
_ATTENTION_OPERANDS = (
    *(_QUERY, Option(1, "key"), Option(2, "value"), Option(3, "attn_mask")),
    *(Option(6, "scale"), Option(7, "enable_gqa", False)),
)

_BELOW_FUNCTIONAL: Args = (
    *(torch.alpha_dropout, torch.feature_alpha_dropout, torch.native_dropout),
    *(torch.feature_dropout, torch.feature_dropout_),
)
_EXPORTED = tuple(
    getattr(torch.ops.aten, name).default for name in ("dropout", "dropout_", "feature_dropout")
)

DROPOUT = Dropper(F.dropout, dropout)
_ATTENTION = Dropper(F.scaled_dot_product_attention, _attention, None, Option(4, "dropout_p", 0.0), _QUERY)
# PyTorch's own code, with no opening hand-over to a mode, and with its two calls that drop served.
_multi_head_attention = with_globals(
    F.multi_head_attention_forward,
    has_torch_function=lambda tensors: False,
    dropout=lambda *args, **kwargs: DROPOUT.serve(*args, **kwargs),
    scaled_dot_product_attention=lambda *args, **kwargs: _ATTENTION.serve(*args, **kwargs),
)
MULTI_HEAD = Dropper(
    F.multi_head_attention_forward,
    _multi_head_attention,
    Option(13, "training", True),
    Option(10, "dropout_p"),
    _QUERY,
)
DROPPERS = (
    *(DROPOUT, _ATTENTION, MULTI_HEAD),
    Dropper(F.dropout1d, dropout1d),
    Dropper(F.dropout2d, dropout2d),
    Dropper(F.dropout3d, dropout3d),
    Dropper(torch.dropout, _native_dropout, _TRAIN),
    Dropper(torch.dropout_, _native_dropout_, _TRAIN),
    Dropper(F.alpha_dropout, None, _OFF_BY_DEFAULT),
    Dropper(F.feature_alpha_dropout, None, _OFF_BY_DEFAULT),
    *(Dropper(function, None, _TRAIN) for function in _BELOW_FUNCTIONAL + _EXPORTED),
)
# By name, since the compiler misses some functions in a dictionary that has functions as keys.
_BY_NAME = {
    name: tuple(dropper for dropper in DROPPERS if dropper.function.__name__ == name)
    for name in {dropper.function.__name__ for dropper in DROPPERS}
}


def find(function: Callable[..., Any]) -> Dropper | None:
    for dropper in _BY_NAME.get(getattr(function, "__name__", ""), ()):
        if dropper.function is function:
            return dropper
    return None


def find_recurrent(function: Callable[..., Any], args: Args) -> Dropper | None:
    if len(args) != 9 or getattr(function, "__name__", "") not in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return None
    rate = 5 if isinstance(args[3], bool) else 6  # a packed sequence brings its batch sizes
    has_layers = args[rate - 1] > 1  # the dropout lies between them
    return Dropper(function, None, Option(rate + 1, "train"), Option(rate, "dropout")) if has_layers else None
