"""The host's time for a call on the GPU back end, up to the driver. It needs a C compiler, and no GPU."""

from collections.abc import Callable
from functools import partial
from unittest import mock

import torch

import keepbit.torch as kb
from keepbit.torch._runtime import launch
from tests import gpusim
from tests.gpusim.for_keepbit import gpu_back_end

from .harness import Figure, Report, Skip, at_most, in_fresh_process, race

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


def seconds_on_an_idle_driver() -> dict[str, list[float]]:
    if obstacle := gpusim.obstacle():
        raise Skip(obstacle)
    as_on_a_device = mock.patch.object(launch, "empty_on_cpu", partial(launch._empty_on, torch.device("cpu")))
    with gpusim.simulate(capability=90, idle=1), gpu_back_end(), as_on_a_device:
        return seconds()


def backward(node: torch.autograd.graph.Node, dy: torch.Tensor) -> None:
    with torch.no_grad():
        node.apply(dy, *[None] * (len(node._input_metadata) - 1))


def run(report: Report) -> None:
    table = report.table(
        "The host's time for a call",
        ["operator", "forward", "forward, recorded for autograd", "backward"],
        "From the public function, or from backward's node, through Triton's launcher, into the simulator's "
        "driver, set to return at once. The tensors are on the CPU and the seed is a tensor that is "
        "given. So a device adds its driver's time, any difference in its allocator's, and with `seed=None` "
        "one `torch.randint`.",
    )
    for name, timings in in_fresh_process(seconds_on_an_idle_driver).items():
        if table.wants(name):
            table.add(name, *(Figure(each * 1e6, " µs", at_most(MOST_MICROSECONDS)) for each in timings))
