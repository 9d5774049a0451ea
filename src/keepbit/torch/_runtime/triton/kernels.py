"""Which launches, or which formulas, serve each kernel on the GPU."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from triton import OutOfResources

from keepbit._contract.kernel import Kernel
from keepbit._gpu import OPERATORS
from keepbit._gpu.attention.plan import is_fused
from keepbit.torch._runtime.formulas import kernels as formulas
from keepbit.torch._runtime.triton.binding import Run, bind

_MADE_WITH_TF32: WeakKeyDictionary[torch.UntypedStorage, bool] = WeakKeyDictionary()  # of forward's `stats`
_TOO_LARGE: set[tuple[torch.device, torch.dtype, int, int]] = set()  # with the sizes of the heads


def allows_tf32() -> bool:
    # Of AMD's devices only one has TF32, and Triton refuses it for the others.
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and torch.version.hip is None


def _bind_float32(plan: Callable[..., Any], names: tuple[str, ...]) -> Run:
    """The TF32 setting may change between two calls of one signature, and between forward and backward.

    Backward's logits must round as those behind `stats` did. Unless that is known, forward runs again.
    """
    runs: dict[tuple[bool, bool], Run] = {}
    is_backward, place = "dy" in names, names.index("stats")

    def run(seed: int | Tensor, *tensors: Tensor) -> None:
        tf32, stats = allows_tf32(), tensors[place].untyped_storage()
        if not is_backward:
            _MADE_WITH_TF32[stats] = tf32
        repeats = _MADE_WITH_TF32.get(stats) != tf32
        if (tf32, repeats) not in runs:
            settings = {"tf32": tf32, "repeats_forward": True} if repeats else {"tf32": tf32}
            runs[tf32, repeats] = bind(partial(plan, **settings), dict(zip(names, tensors, strict=True)))
        runs[tf32, repeats](seed, *tensors)

    return run


def _bind_attention(plan: Callable[..., Any], by_formulas: Any, arrays: Mapping[str, Tensor]) -> Run:
    """Once a kernel does not fit, neither pass is fused: the formulas leave backward no `stats`."""
    q, v = arrays["q"], arrays["v"]
    fused = _bind_float32(plan, tuple(arrays)) if q.dtype == torch.float32 else bind(plan, arrays)
    device, heads = q.device, (q.device, q.dtype, q.shape[-1], v.shape[-1])

    def run(seed: int | Tensor, *tensors: Tensor) -> None:
        if not (_TOO_LARGE and heads in _TOO_LARGE):
            try:
                return fused(seed, *tensors)
            except OutOfResources:
                _TOO_LARGE.add(heads)
            formulas.warn_once(device, "a kernel does not fit this GPU")
        return by_formulas(seed, list(tensors))

    return run


def _bind_to(kernel: Kernel, options: Any, arrays: Mapping[str, Tensor]) -> Run:
    plan = partial(getattr(OPERATORS[kernel.operator], kernel.name), options)
    if kernel.operator != "attention":
        return bind(plan, arrays)
    by_formulas = partial(formulas.run, kernel, options, tuple(arrays))
    if is_fused(options, arrays):
        return _bind_attention(plan, by_formulas, arrays)
    return lambda seed, *tensors: by_formulas(seed, list(tensors))


def _run(bound: list[Run], kernel: Kernel, options: Any, names: Any, seed: Any, arrays: list[Tensor]) -> None:
    if not bound:
        bound.append(_bind_to(kernel, options, dict(zip(names, arrays, strict=True))))
    bound[0](seed if isinstance(seed, Tensor) else (seed or 0) % 2**64, *arrays)


def bind_kernel(kernel: Kernel, options: Any, names: tuple[str, ...]) -> Callable[[Any, list[Tensor]], None]:
    """The launches are planned from tensors, and so at the first run."""
    if kernel.operator not in OPERATORS:
        raise NotImplementedError(f"{kernel.name} has no GPU kernel")
    return partial(_run, [], kernel, options, names)
