"""The CPU back end: for each operator, the module that declares its routines and launches them."""

from collections.abc import Mapping
from typing import Any

from keepbit._contract.kernel import Kernel
from keepbit._cpu.attention import launch as attention
from keepbit._cpu.choice import launch as choice
from keepbit._cpu.dropout import launch as dropout
from keepbit._cpu.graph import launch as graph
from keepbit._cpu.linear import launch as linear
from keepbit._cpu.program import Launch
from keepbit._cpu.softmax import launch as softmax
from keepbit._strides.axes import Strided

OPERATORS = {
    "dropout": dropout,
    "linear": linear,
    "softmax": softmax,
    "attention": attention,
    "graph": graph,
    "choice": choice,
}


def prepare(kernel: Kernel, options: Any, threads: int, layouts: Mapping[str, Strided]) -> Launch:
    """It runs on any team, and best on one of `threads`. `NotImplementedError` declines the call."""
    launch: Launch = getattr(OPERATORS[kernel.operator], kernel.name)(options, threads, **layouts)
    return launch
