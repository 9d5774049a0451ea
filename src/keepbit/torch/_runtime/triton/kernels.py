"""Which launches, or which formulas, serve each kernel on the GPU."""

from collections.abc import Callable, Mapping
from functools import partial
from subprocess import CalledProcessError
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from triton import OutOfResources

from keepbit._contract.kernel import Kernel
from keepbit._gpu import OPERATORS
from keepbit._gpu.attention.plan import is_fused
from keepbit.torch._runtime.formulas import kernels as formulas
from keepbit.torch._runtime.triton.availability import BUILD_ADVICE
from keepbit.torch._runtime.triton.binding import Run, bind

_MADE_WITH_TF32: WeakKeyDictionary[torch.UntypedStorage, bool] = WeakKeyDictionary()  # of forward's `stats`
_REFUSED: set[tuple[Any, ...]] = set()  # each is a device and an operator, with attention's type and heads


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


def _why_refused(error: Exception) -> str:
    """Empty for any other error. Triton 3.6 builds a launcher in C at each kernel's first launch."""
    if isinstance(error, OutOfResources):
        return "a kernel does not fit this GPU"
    if isinstance(error, (OSError, CalledProcessError)) or "C compiler" in str(error):
        return f"Triton cannot build a kernel ({type(error).__name__}: {error}); {BUILD_ADVICE}"
    return ""


def _bind_to(kernel: Kernel, options: Any, arrays: Mapping[str, Tensor]) -> Run:
    """Once a kernel is refused, the formulas serve both passes: they leave backward no `stats`."""
    plan = partial(getattr(OPERATORS[kernel.operator], kernel.name), options)
    by_formulas = partial(formulas.run, kernel, options, tuple(arrays))
    family: tuple[Any, ...] = next(iter(arrays.values())).device, kernel.operator
    if kernel.operator != "attention":
        launch = bind(plan, arrays)
    elif is_fused(options, arrays):
        q, v = arrays["q"], arrays["v"]
        launch = _bind_float32(plan, tuple(arrays)) if q.dtype == torch.float32 else bind(plan, arrays)
        family += (q.dtype, q.shape[-1], v.shape[-1])
    else:
        return lambda seed, *tensors: by_formulas(seed, list(tensors))

    def run(seed: int | Tensor, *tensors: Tensor) -> None:
        if not (_REFUSED and family in _REFUSED):
            try:
                return launch(seed, *tensors)
            except Exception as error:
                if not (reason := _why_refused(error)):
                    raise
            _REFUSED.add(family)
            formulas.warn_once(family[0], reason)
        return by_formulas(seed, list(tensors))

    return run


def run(bound: list[Run], kernel: Kernel, options: Any, names: Any, seed: Any, arrays: list[Tensor]) -> None:
    """The launches are planned from tensors, and so at the first run. `bound` keeps them."""
    if not bound:
        bound.append(_bind_to(kernel, options, dict(zip(names, arrays, strict=True))))
    bound[0](seed if isinstance(seed, Tensor) else (seed or 0) % 2**64, *arrays)
