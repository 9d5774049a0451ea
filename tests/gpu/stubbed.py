"""What reaches a stub of the CUDA driver."""

import functools
from unittest import mock

import torch

from benchmarks._gpu_stub import reaching_the_driver
from keepbit._contract.dropout import DropoutOptions, check_mask_box
from keepbit._gpu.dropout import kernels
from keepbit._operators.dropout import DROPOUT
from keepbit.torch._runtime.triton.kernels import _bind_to

KERNELS = [kernels.keep_mask_kernel, kernels.apply_mask_kernel]


def prepared_and_fresh_launches():
    """For each call, the launches of a binding that has served earlier calls, and those of a new one.

    Dropout on permuted data has two launches, scratch, a seed, and tensors inside tuples.
    """
    options, data = DropoutOptions(check_mask_box((5, 32), (), None), 0.1), torch.empty(1000)

    def arrays(offset):
        return {
            name: data[at : at + 160].view(32, 5).T for name, at in (("x", offset), ("out", offset + 160))
        }

    prepared, pairs, scratch = (
        _bind_to(DROPOUT, options, arrays(0)),
        [],
        torch.empty(20, dtype=torch.uint8),
    )
    calls = [(0, 1), (320, 2**64 - 1), (1, 3), (321, 4), (0, torch.tensor(5)), (320, torch.tensor(6)), (0, 7)]
    with mock.patch.object(torch.Tensor, "new_empty_strided", lambda *_, dtype: scratch):
        for offset, seed in calls:
            runs = (prepared, _bind_to(DROPOUT, options, arrays(offset)))
            starts = [functools.partial(run, seed, *arrays(offset).values()) for run in runs]
            with mock.patch.object(KERNELS[0], "run", wraps=KERNELS[0].run) as entry:
                own = reaching_the_driver(starts[0], KERNELS)
            pairs.append((own, reaching_the_driver(starts[1], KERNELS), entry.called))
    return pairs
