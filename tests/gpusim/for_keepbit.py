"""All that the simulator knows of keepbit: how to send CPU tensors to its GPU back end."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

import torch
import triton


@contextlib.contextmanager
def gpu_back_end() -> Iterator[None]:
    """Use it inside `simulate()`, before keepbit has chosen a back end."""
    # keepbit lets CPU tensors through only if the variable is set. Triton and the kernels read the knob.
    with (
        mock.patch.dict(os.environ, KEEPBIT_BACKEND="triton", TRITON_INTERPRET="1"),
        mock.patch.dict(vars(triton.knobs.runtime), interpret=False),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
    ):
        yield
