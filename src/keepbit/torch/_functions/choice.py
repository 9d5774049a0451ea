"""Log-probability, entropy and sampling under a mask."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor

from keepbit._contract.arrays import ArrayInfo, Shape
from keepbit._contract.bitmask import BitMask, check_bits
from keepbit._contract.masks import BIT, Infos, mask_infos, mask_operands
from keepbit._contract.scalars import check_flag
from keepbit._formulas.namespace import Named
from keepbit._operators import choice as definitions
from keepbit._operators.choice import ChoiceOptions, UniformOptions, check_choice
from keepbit._strides.results import dense
from keepbit.torch._arguments.indices import checked, passes_quickly
from keepbit.torch._arguments.seeds import Seed
from keepbit.torch._arguments.tensors import check_tensor, check_whole_tensors, info, optional_info
from keepbit.torch._arguments.visibility import given_masks, split_mask
from keepbit.torch._runtime import launch
from keepbit.torch._runtime.launch import Launcher, Layouts, Results
from keepbit.torch._runtime.operator import Operator

Where = Tensor | BitMask | None


def _draw_and_find(
    draw: Launcher, find: Launcher, shape: Shape | None, x: Tensor, where: Any, seed: Any
) -> Results:
    (u,) = draw(seed)
    return find(x, where, u if shape is None else u.expand(shape).contiguous())


class _Sample(Operator):
    """Two kernels: one draws each row's number, and one finds its position."""

    def formula(self, options: ChoiceOptions, **operands: Any) -> Named:
        """For export alone."""
        if options.seed_is_given:
            raise NotImplementedError(
                "masked_sample with seed= cannot be exported to ONNX or TorchScript, which draw other "
                "numbers; leave that argument out"
            )
        x, u = operands["x"], torch.rand(operands["x"].shape[:-1], device=operands["x"].device)
        return super().formula(
            options, x=x, u=torch.stack([u, torch.zeros_like(u)], -1), where=operands.get("where")
        )

    def needs(self, requiring_grad: Collection[str]) -> frozenset[str]:
        return frozenset()

    def drawing_rate(self, options: ChoiceOptions) -> float:
        return 1.0

    def prepare(self, options: ChoiceOptions, device: torch.device, layouts: Layouts) -> Launcher:
        x: Any = layouts["x"]
        draw = launch.prepare(
            definitions.UNIFORM, UniformOptions(x.shape[options.mapped_axes : -1]), device, {}
        )
        u = dense("float32", (*x.shape[:-1], 2))
        find = launch.prepare(definitions.SAMPLE, options, device, {**layouts, "u": u})
        return partial(_draw_and_find, draw, find, u.shape if options.mapped_axes else None)


_INPUTS = "Tensor x, Tensor? where"
_OPTIONS = "float temperature, SymInt[]? where_shape"
CHOICE = Operator(
    definitions.CHOICE, f"choice({_INPUTS}, Tensor? index, {_OPTIONS}) -> (Tensor, Tensor, Tensor)"
)
Operator(
    definitions.CHOICE_BACKWARD,
    f"choice_backward({_INPUTS}, Tensor? index, Tensor stats, Tensor? dlog_prob, Tensor? dentropy, "
    f"{_OPTIONS}) -> Tensor",
)
SAMPLE = _Sample(
    definitions.SAMPLE,
    f"masked_sample({_INPUTS}, Tensor? seed, {_OPTIONS}, SymInt seed_number, bool seed_is_given, "
    "int mapped_axes) -> Tensor",
)


def checked_choice(
    x: Any, where: Any, index: Any, temperature: Any, name: str = "x"
) -> tuple[ChoiceOptions, Tensor | None]:
    """The options, and `where` as an operand."""
    check_whole_tensors(name, x, index=index)
    masks = given_masks(name, x, where=where)
    options = check_choice(info(x), mask_infos(masks, info), optional_info(index), temperature, name)
    return options, mask_operands(masks, x.ndim, x.ndim - 1).get("where")


def _check(operands: Infos, temperature: Any, mask_shape: Shape | None) -> ChoiceOptions:
    """As `checked_choice`, of a mask that `split_mask` gave."""
    if mask_shape is not None:
        check_bits(operands["where"], mask_shape)
        operands = {**operands, "where": ArrayInfo(mask_shape, BIT)}
    return check_choice(operands["x"], operands, operands.get("index"), temperature)


def _check_sample(
    operands: Infos, temperature: Any, mask_shape: Shape | None, seed_is_given: bool
) -> ChoiceOptions:
    return _check(operands, temperature, mask_shape)._replace(seed_is_given=seed_is_given)


def _choose(x: Any, where: Any, index: Any, temperature: Any) -> tuple[Any, ...]:
    mask, mask_shape = split_mask(where)
    if (index is None or passes_quickly(index, x)) and (
        results := CHOICE.run_if_plain(_check, (x, mask, index), (temperature, mask_shape))
    ):
        return results
    options, mask = checked_choice(x, where, index, temperature)
    index = None if index is None else checked("index", index, x.shape[-1], "below")
    return CHOICE(options, x=x, where=mask, index=index)


@overload
def masked_log_prob(
    x: Tensor,
    index: Tensor,
    where: Where = ...,
    *,
    temperature: float = ...,
    return_entropy: Literal[False] = ...,
) -> Tensor: ...
@overload
def masked_log_prob(
    x: Tensor, index: Tensor, where: Where = ..., *, temperature: float = ..., return_entropy: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def masked_log_prob(
    x: Tensor, index: Tensor, where: Where = None, *, temperature: float = 1.0, return_entropy: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """`masked_log_softmax` along the last axis, at one index for each row.

    It allocates nothing of `x`'s size except the gradient. The result has `x`'s shape without its last axis.
    It is float64 for float64, and otherwise float32.

    Args:
        x: The logits, of a float type. A -inf is hidden.
        index: Integers of the result's shape. A hidden one gives -inf and a negative one 0, and neither has
            a gradient. An index past the end raises a `ValueError` on the CPU, and gives NaN on CUDA.
        where: As in `masked_softmax`.
        temperature: Divides the logits. It is finite and above 0.
        return_entropy: Give `(log_prob, entropy)`, from the same pass.
    """
    return_entropy = check_flag("return_entropy", return_entropy)
    check_tensor("index", index)
    results = _choose(x, where, index, temperature)
    return results[:2] if return_entropy else results[0]


def masked_entropy(x: Tensor, where: Where = None, *, temperature: float = 1.0) -> Tensor:
    """The entropy of each row's `masked_softmax`, in nats. An empty row gives 0.

    See `masked_log_prob` for the arguments, and for the result's shape and type.
    """
    return _choose(x, where, None, temperature)[1]


def masked_sample(
    x: Tensor, where: Where = None, *, temperature: float = 1.0, seed: Seed | None = None
) -> Tensor:
    """Draw one position from each row's `masked_softmax`, as int64. It is never a hidden one.

    A row that is empty, or has a visible NaN or +inf, gives -1. `seed` works as in `dropout`, with the same
    samples in every front end. See `masked_log_prob` for the other arguments.
    """
    mask, mask_shape = split_mask(where)
    if results := SAMPLE.run_if_plain(
        _check_sample, (x, mask), (temperature, mask_shape, seed is not None), seed
    ):
        return results[0]
    options, mask = checked_choice(x, where, None, temperature)
    options = options._replace(seed_is_given=seed is not None)
    return SAMPLE(options, x=x, where=mask, seed=SAMPLE.seed(seed, x, 1.0, None))[0]
