"""Runs the PTX that Triton compiles on the CPU, behind Triton's own launcher.

    with simulate(capability=86):  # any field of `Settings`; so is `GPUSIM="reverse=1 skew=1"`
        kernel[grid](*cpu_tensors)

Global addresses are the host's. Each opcode becomes a small C function, kept in `~/.cache/gpusim`, that works
on a warp's 32 lanes. Warps run one at a time, each as far as its next barrier. Registers and shared memory
start as NaN, and so does the target of a `cp.async` until it is waited for. A launch fails on:

- an unknown instruction, a grid past CUDA's limits, a deadlock, or a loop that does not end;
- a misaligned access, or one outside shared memory or the storages of the launch's tensors;
- two warps that conflict in shared memory with no barrier between them.

It cannot show:

- timing, streams, CUDA graphs, and whatever PyTorch or keepbit does only for a CUDA tensor;
- races in global memory (`reverse=1` may expose them) or among one warp's lanes, and it ignores fences;
- ptxas's own code (`fuse=1` contracts the products and sums that ptxas may);
- the exact bits of approximate instructions (`skew` moves them) and of tensor cores;
- AMD's code. Atomics, local memory, calls, TMA, clusters and float8 are unknown, and fail as such.
"""

from .driver import obstacle, simulate

__all__ = ["obstacle", "simulate"]
