"""The host's time for a call on the GPU back end, up to the driver. It needs a C compiler, and no GPU."""

from collections.abc import Callable
from functools import partial

import torch

import keepbit.torch as kb

from ._gpu_stub import on_a_stub_driver
from .harness import Figure, Report, at_most, race

P = 0.1
MOST_MICROSECONDS = 40


def calls(x: torch.Tensor, seed: torch.Tensor) -> dict[str, Callable[[], torch.Tensor]]:
    padding, residual, bias = x[:, :1, :1] > 0, x.detach(), x.detach()[0, 0, 0]
    return {
        "dropout": partial(kb.dropout, x, P, seed=seed),
        "dropout_add with bias": partial(kb.dropout_add, x, residual, P, bias=bias, seed=seed),
        "masked softmax": partial(kb.masked_softmax, x, padding),
        "attention": partial(kb.attention, x, x, x, causal=True, dropout_p=P, seed=seed),
    }


def seconds() -> dict[str, list[float]]:
    x, seed = torch.ones(2, 2, 64, 64, dtype=torch.bfloat16), torch.tensor(7)
    leaf, found = x.clone().requires_grad_(), {}
    for (name, plain), recorded in zip(calls(x, seed).items(), calls(leaf, seed).values(), strict=True):
        y = recorded()  # its node is called as autograd's engine would
        contenders = {"plain": plain, "recorded": recorded, "backward": partial(backward, y.grad_fn, x)}
        result = race(contenders, rounds=5)
        found[name] = [result.seconds(way) for way in contenders]
    return found


def backward(node: torch.autograd.graph.Node, dy: torch.Tensor) -> None:
    with torch.no_grad():
        node.apply(dy, *[None] * (len(node._input_metadata) - 1))


def run(report: Report) -> None:
    table = report.table(
        "The host's time for a call",
        ["operator", "forward", "forward, recorded for autograd", "backward"],
        "From the public function, or from backward's node, through Triton's launcher, into a stub of the "
        "CUDA driver that returns at once. The tensors are on the CPU and the seed is a tensor that is "
        "given. So a device adds its driver's time, any difference in its allocator's, and with `seed=None` "
        "one `torch.randint`.",
    )
    for name, timings in on_a_stub_driver(seconds).items():
        if table.wants(name):
            table.add(name, *(Figure(each * 1e6, " µs", at_most(MOST_MICROSECONDS)) for each in timings))
