"""Log-probability with entropy, its backward, and sampling."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepbit._contract import choice as contract
from keepbit._contract.arrays import Shape
from keepbit._contract.choice import ChoiceOptions, UniformOptions
from keepbit._contract.kernel import Kernel
from keepbit._formulas import choice as formulas
from keepbit._strides.results import dense
from keepbit.torch._runtime import launch
from keepbit.torch._runtime.autograd import Gradient
from keepbit.torch._runtime.launch import Launcher, Layouts, Named, Results
from keepbit.torch._runtime.namespace import XP
from keepbit.torch._runtime.operator import Operator
from keepbit.torch._runtime.schema import Schema

_INPUTS = "Tensor x, Tensor? where"
_OPTIONS = "float temperature, SymInt[]? where_shape"


class _OnRows(Operator):
    def batched(self, options: Any, size: int) -> Any:
        return options


class Choice(_OnRows):
    kernel = contract.CHOICE
    schemas = (
        Schema(f"choice({_INPUTS}, Tensor? index, {_OPTIONS}) -> (Tensor, Tensor, Tensor)", ChoiceOptions),
    )
    constant_results = ("stats",)

    def formula(self, options: ChoiceOptions, **operands: Any) -> Named:
        return formulas.choice(XP, options, **operands)

    def saves(self, options: ChoiceOptions, needs: Collection[str]) -> tuple[Any, tuple[str, ...]]:
        return options, (*self.operands, "stats")

    def gradient(self, options: ChoiceOptions, needs: Collection[str]) -> Gradient:
        return Gradient(CHOICE_BACKWARD, options, ("dlog_prob", "dentropy"), {"x": "out"})


class ChoiceBackward(_OnRows):
    """`stats` only spares the kernel some work: the formula makes it again from the inputs."""

    kernel = contract.CHOICE_BACKWARD
    schemas = (
        Schema(
            f"choice_backward({_INPUTS}, Tensor? index, Tensor stats, Tensor? dlog_prob, Tensor? dentropy, "
            f"{_OPTIONS}) -> Tensor",
            ChoiceOptions,
        ),
    )

    def formula(self, options: ChoiceOptions, **operands: Any) -> Named:
        del operands["stats"]
        return {"out": formulas.choice_backward(XP, options, **operands)}


class SampleOptions(NamedTuple):
    temperature: float
    where_shape: Shape | None
    seed_is_given: bool
    mapped_axes: int = 0  # `vmap`'s, along which the random numbers are the same

    @property
    def choice(self) -> ChoiceOptions:
        return ChoiceOptions(self.temperature, self.where_shape)


def _draw_and_find(
    draw: Launcher, find: Launcher, shape: Shape | None, x: Tensor, where: Any, seed: Any
) -> Results:
    (u,) = draw(seed)
    return find(x, where, u if shape is None else u.expand(shape).contiguous())


class Sample(Operator):
    """Two kernels: one draws each row's number, and one finds its position."""

    kernel = Kernel(
        "choice",
        "sample",
        ("x", "where", "seed"),
        contract.SAMPLE.results,
        lambda options, **operands: contract.SAMPLE.describe(options.choice, **operands),
    )
    schemas = (
        Schema(
            f"masked_sample({_INPUTS}, Tensor? seed, {_OPTIONS}, SymInt seed_number, bool seed_is_given, "
            "int mapped_axes) -> Tensor",
            SampleOptions,
        ),
    )
    constant_results = ("index",)

    def formula(self, options: SampleOptions, **operands: Any) -> Named:
        """For export alone."""
        if options.seed_is_given:
            raise NotImplementedError(
                "masked_sample with seed= cannot be exported to ONNX or TorchScript, which draw other "
                "numbers; leave that argument out"
            )
        x, u = operands["x"], torch.rand(operands["x"].shape[:-1], device=operands["x"].device)
        parts = torch.stack([u, torch.zeros_like(u)], -1)
        return {"index": formulas.sample(XP, options.choice, x, parts, operands.get("where"))}

    def batched(self, options: SampleOptions, size: int) -> SampleOptions:
        return options._replace(mapped_axes=options.mapped_axes + 1)

    def needs(self, requiring_grad: Collection[str]) -> frozenset[str]:
        return frozenset()

    def drawing_rate(self, options: SampleOptions) -> float:
        return 1.0

    def prepare(self, options: SampleOptions, device: torch.device, layouts: Layouts) -> Launcher:
        x: Any = layouts["x"]
        draw = launch.prepare(contract.UNIFORM, UniformOptions(x.shape[options.mapped_axes : -1]), device, {})
        u = dense("float32", (*x.shape[:-1], 2))
        find = launch.prepare(contract.SAMPLE, options.choice, device, {**layouts, "u": u})
        return partial(_draw_and_find, draw, find, u.shape if options.mapped_axes else None)


CHOICE = Choice()
CHOICE_BACKWARD = ChoiceBackward()
SAMPLE = Sample()
