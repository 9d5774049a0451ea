"""Forward plus backward of each operator, in keepbit and in PyTorch, on the same float32 tensors."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import keepbit
import keepbit.torch as kb

from ._training import twin
from .harness import Race, check_agreement, race

P = 0.1
Forward = Callable[[], Tensor]


def _race(keepbit: Forward, pytorch: Forward, inputs: list[Tensor], rounds: int) -> Race:
    dy = torch.randn_like(pytorch())
    forwards = {"keepbit": keepbit, "PyTorch": pytorch}
    return race(
        {name: lambda f=f: torch.autograd.grad(f(), inputs, dy) for name, f in forwards.items()},
        rounds=rounds,
    )


def _leaf(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def dropout(elements: int, rounds: int) -> Race:
    x = _leaf(elements)
    return _race(lambda: kb.dropout(x, P), lambda: F.dropout(x, P), [x], rounds)


def masked_softmax(shape: tuple[int, int], rounds: int) -> Race:
    x, visible = _leaf(*shape), torch.rand(shape) < 0.75
    visible[:, 0] = True
    hidden = ~visible

    def pytorch() -> Tensor:
        return x.masked_fill(hidden, -torch.inf).softmax(-1)

    check_agreement("masked_softmax", kb.masked_softmax(x, visible), pytorch())
    return _race(lambda: kb.masked_softmax(x, visible), pytorch, [x], rounds)


def attention(shape: tuple[int, ...], rounds: int) -> Race:
    q, k, v = inputs = [_leaf(*shape) for _ in range(3)]
    check_agreement("attention", kb.attention(q, k, v), F.scaled_dot_product_attention(q, k, v))
    return _race(
        lambda: kb.attention(q, k, v, dropout_p=P),
        lambda: F.scaled_dot_product_attention(q, k, v, dropout_p=P),
        inputs,
        rounds,
    )


def dropout_linear(shape: tuple[int, int], rounds: int) -> Race:
    """To 16 features, as in LoRA."""
    x, weight = _leaf(*shape), _leaf(16, shape[1])
    return _race(
        lambda: kb.dropout_linear(x, weight, p=P),
        lambda: F.linear(F.dropout(x, P), weight),
        [x, weight],
        rounds,
    )


def patched_mlp(width: int, batch: int, rounds: int, summed: bool = False) -> Race:
    """Three hidden layers, each a linear layer, ReLU and dropout. A `summed` one ends at its last dropout."""
    hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU(), nn.Dropout(P))]
    stock, x = nn.Sequential(*hidden, *[nn.Linear(width, width)][summed:]), torch.randn(batch, width)
    parameters = list(stock.parameters())
    patched = kb.patch(twin(stock))
    if summed:  # so that the dropout's gradient is one number, broadcast
        return _race(lambda: patched(x).sum(), lambda: stock(x).sum(), parameters, rounds)
    return _race(lambda: patched(x), lambda: stock(x), parameters, rounds)


def numpy_dropout(elements: int, rounds: int) -> Race:
    """Forward alone, with a `Generator` and the mask."""
    x, generator = np.ones(elements, np.float32), np.random.default_rng(0)

    def plain() -> tuple[np.ndarray, np.ndarray]:
        keep = generator.random(x.shape, np.float32) >= P
        return x * keep / (1 - P), keep

    ours = partial(keepbit.dropout, x, P, seed=generator, return_mask=True)
    return race({"keepbit": ours, "NumPy": plain}, rounds=rounds)
