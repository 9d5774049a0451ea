"""The peak memory of attention's forward mode."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import torch

import keepbit.jax
import keepbit.torch

from .harness import Report, in_fresh_process, megabytes, peak_growth, under

SHAPE = (1, 4, 4096, 64)


def _torch_call(p: float) -> Callable[[], object]:
    attend = partial(keepbit.torch.attention, causal=True, dropout_p=p)
    torch.func.jvp(attend, *map(tuple, torch.randn(2, 3, 1, 1, 16, 64)))  # loads the kernels
    return partial(torch.func.jvp, attend, *map(tuple, torch.randn(2, 3, *SHAPE)))


def _jax_call(p: float) -> Callable[[], object]:
    attend = partial(keepbit.jax.attention, causal=True, dropout_p=p, seed=0)
    arrays = np.random.default_rng(0).standard_normal((2, 3, *SHAPE), np.float32)
    arguments = jax.block_until_ready([tuple(map(jax.numpy.array, each)) for each in arrays])
    compiled = jax.jit(partial(jax.jvp, attend)).lower(*arguments).compile()
    return lambda: jax.block_until_ready(compiled(*arguments))


def _growth(prepare: Callable[[float], Callable[[], object]], p: float) -> int:
    return peak_growth(prepare(p))


def run(report: Report) -> None:
    table = report.table(
        "Peak memory in forward mode",
        [f"causal attention, {SHAPE}", "peak"],
        "How far the call raises a new process's peak, with a tangent for each of `q`, `k` and `v`. One "
        "array of all the scores would take 268 MB.",
    )
    for name, prepare in {"`torch.func.jvp`": _torch_call, "`jax.jvp` under `jit`": _jax_call}.items():
        for p in (0.0, 0.1):
            if table.wants(label := f"{name}, p={p:g}"):
                table.add(label, megabytes(in_fresh_process(_growth, prepare, p), under(250)))
