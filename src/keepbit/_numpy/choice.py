"""Log-probability, entropy and sampling under a mask, on NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keepbit._contract.arrays import check_float
from keepbit._contract.bitmask import BitMask
from keepbit._contract.indices import check_below
from keepbit._contract.masks import mask_infos, mask_operands
from keepbit._contract.scalars import check_flag
from keepbit._numpy.arrays import Array, as_input, given_masks, info, optional_info
from keepbit._numpy.launch import launch
from keepbit._numpy.seeds import Seed, resolve_seed
from keepbit._operators import choice
from keepbit._operators.choice import ChoiceOptions


def _checked(
    x: Any, where: Any, temperature: Any, index: Array | None = None
) -> tuple[ChoiceOptions, dict[str, Any]]:
    x, masks = as_input("x", x), given_masks(where=where)
    options = choice.check_choice(info(x), mask_infos(masks, info), optional_info(index), temperature)
    operands = {"x": x} | mask_operands(masks, x.ndim, x.ndim - 1)
    if index is None:
        return options, operands
    if index.size:
        check_below("index", int(index.max()), x.shape[-1])
    return options, operands | {"index": np.ascontiguousarray(index)}


def masked_log_prob(
    x: ArrayLike,
    index: ArrayLike,
    where: ArrayLike | BitMask | None = None,
    *,
    temperature: float = 1.0,
    return_entropy: bool = False,
) -> Array | tuple[Array, Array]:
    """`masked_log_softmax` along the last axis, at one index for each row, with no array of `x`'s size.

    The result has `x`'s shape without its last axis. It is float64 for float64, and otherwise float32.

    Args:
        x: The logits, of a float type. A -inf is hidden.
        index: Integers of the result's shape. A hidden index gives -inf, and a negative one gives 0. An
            index past the end raises a `ValueError`.
        where: As in `masked_softmax`.
        temperature: Divides the logits. It is finite and above 0.
        return_entropy: Give `(log_prob, entropy)`, from the same pass.
    """
    return_entropy = check_flag("return_entropy", return_entropy)
    options, operands = _checked(x, where, temperature, as_input("index", index))
    results = launch(choice.CHOICE, options, **operands)
    return (results["log_prob"], results["entropy"]) if return_entropy else results["log_prob"]


def masked_entropy(
    x: ArrayLike, where: ArrayLike | BitMask | None = None, *, temperature: float = 1.0
) -> Array:
    """The entropy of each row's `masked_softmax`, in nats. An empty row gives 0.

    See `masked_log_prob` for the arguments, and for the result's shape and type.
    """
    options, operands = _checked(x, where, temperature)
    return launch(choice.CHOICE, options, **operands)["entropy"]


def masked_sample(
    x: ArrayLike, where: ArrayLike | BitMask | None = None, *, temperature: float = 1.0, seed: Seed = None
) -> Array:
    """Draw one position from each row's `masked_softmax`, as int64. It is never a hidden one.

    A row that is empty, or has a visible NaN or +inf, gives -1. `seed` works as in `dropout`, with the same
    samples in every front end. See `masked_log_prob` for the other arguments.
    """
    options, operands = _checked(x, where, temperature)
    rows = choice.UniformOptions(operands["x"].shape[:-1])
    u = launch(choice.UNIFORM, rows, seed=resolve_seed(seed, 1.0, None))["u"]
    return launch(choice.SAMPLE, options, **operands, u=u)["index"]


def _backward(options: ChoiceOptions, operands: dict[str, Any], **gradients: Any) -> Array:
    rows = operands["x"].shape[:-1]
    gradients = {name: as_input(name, each) for name, each in gradients.items()}
    for name, gradient in gradients.items():
        check_float(name, info(gradient).dtype)
        if gradient.shape != rows:
            raise ValueError(f"{name} has shape {gradient.shape}; it must be {rows}, one for each row of x")
    stats = launch(choice.CHOICE, options, **operands)["stats"]
    gradients = {name: np.ascontiguousarray(each, stats.dtype) for name, each in gradients.items()}
    return launch(choice.CHOICE_BACKWARD, options, **operands, stats=stats, **gradients)["out"]


def masked_log_prob_backward(
    dlog_prob: ArrayLike,
    x: ArrayLike,
    index: ArrayLike,
    where: ArrayLike | BitMask | None = None,
    *,
    temperature: float = 1.0,
    dentropy: ArrayLike | None = None,
) -> Array:
    """The gradient of `masked_log_prob`'s `x`, from its result's gradient and that of the entropy, if any.

    Pass the other arguments as in the forward call. A hidden or negative index has no gradient.
    """
    gradients = {"dlog_prob": dlog_prob} | ({} if dentropy is None else {"dentropy": dentropy})
    options, operands = _checked(x, where, temperature, as_input("index", index))
    return _backward(options, operands, **gradients)


def masked_entropy_backward(
    dentropy: ArrayLike, x: ArrayLike, where: ArrayLike | BitMask | None = None, *, temperature: float = 1.0
) -> Array:
    """The gradient of `masked_entropy`'s `x`, from its result's gradient and the forward call's arguments."""
    return _backward(*_checked(x, where, temperature), dentropy=dentropy)
