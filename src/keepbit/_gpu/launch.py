"""Launches, and the one place from which they start.

A back end's function starts nothing: it yields the `Launch`es for tensors like those that it is given. So the
front end plans once for each layout, and a later call only brings its addresses and its seed. Any other
tensor in a launch is scratch, which each call gets anew and uninitialised.
"""

import contextlib
import threading
import traceback
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# AMD's grids hold under 2**32 threads, and a program has at most 1,024.
MAX_PROGRAMS = 2**22 - 1

_interpreter_lock = threading.Lock()
_fewer_stages: dict[Hashable, int] = {}  # for the kernels that a device has refused


@contextlib.contextmanager
def _in_interpreter() -> Iterator[None]:
    # The interpreter keeps the running program in globals, and its NumPy warns of each NaN and overflow.
    with _interpreter_lock, warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


class Launch:
    """`programs` programs of `kernel`, with its arguments and Triton's options by name.

    `start` supplies `first_program`, which every kernel takes, and `seed_pointer` and `seed` to one that
    draws. All three belong in the kernel's `do_not_specialize`. Tensors may lie inside tuples.
    """

    def __init__(self, kernel: Any, programs: int, /, **arguments: Any) -> None:
        self.kernel, self.programs, self.arguments = kernel, programs, arguments

    def start(self, device: torch.device, seed: int | Tensor = 0) -> Any:
        """Run on the current stream of `device`. Returns the compiled kernel, if one grid was enough."""
        # A product and a sum each round, as on every other back end. Only `tl.fma` fuses.
        arguments, compiled = self.arguments | {"enable_fp_fusion": False}, None
        if "seed" in self.kernel.arg_names:
            on_device = isinstance(seed, Tensor)
            arguments |= {"seed_pointer": seed if on_device else None, "seed": 0 if on_device else seed}
        # Triton launches on the current device, wherever the tensors are.
        with _in_interpreter() if INTERPRETED else torch.cuda.device(device):
            for first in range(0, self.programs, MAX_PROGRAMS):
                compiled = self._start_grid(min(MAX_PROGRAMS, self.programs - first), first, arguments)
        return compiled if self.programs <= MAX_PROGRAMS else None

    def _variant(self) -> Hashable:
        return triton.runtime.driver.active.get_current_device(), self.kernel.fn, self.arguments.get("FORM")

    def _start_grid(self, programs: int, first: int, arguments: dict[str, Any]) -> Any:
        """Each stage of a pipelined loop holds its tiles in shared memory, and some devices have little."""
        while True:
            if _fewer_stages and (stages := _fewer_stages.get(self._variant())):
                arguments["num_stages"] = stages
            try:
                return self.kernel[(programs,)](first_program=first, **arguments)
            except triton.OutOfResources as error:
                # A frame of Triton's holds the error, and that cycle would keep every tensor of the call.
                traceback.clear_frames(error.__traceback__)
                if arguments.get("num_stages", 1) == 1:
                    raise
                _fewer_stages[self._variant()] = arguments["num_stages"] - 1


def has_warp_groups() -> bool:
    """Whether the current device's tensor cores read their operands from shared memory, as an H100's do."""
    return bool(INTERPRETED) or triton.runtime.driver.active.get_current_target().arch in range(90, 120)


def is_amd() -> bool:
    return not INTERPRETED and triton.runtime.driver.active.get_current_target().backend == "hip"


def index_type(wide: bool) -> tl.dtype:
    return tl.int64 if wide else tl.int32


@triton.jit
def program_index(first_program: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return first_program.to(INDEX) + tl.program_id(0)


def _interpreted_steps(count: tl.tensor) -> Iterator[tl.tensor]:
    step = tl.full((), 0, tl.int32)
    while step < count:
        yield step
        step = step + 1


# The compiler overlaps loads with arithmetic only in a `for`, but the interpreter of Triton 3.6 cannot count
# to a tensor.
steps = _interpreted_steps if INTERPRETED else tl.range
