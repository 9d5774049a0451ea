"""What `keepbit info --gpu` checks and times. The NumPy functions stand for the CPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import keepbit.torch as kb
from keepbit._cli.self_test import KNOWN_MASKS, LOGITS, WEIGHTS, WHERE
from keepbit._contract.shard import Shard
from keepbit._numpy import attention, choice, dropout, softmax
from keepbit.torch._runtime.backend import chosen_backend, why_no_kernel

_P, _SEED = 0.1, 2**63 + 7
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # as shares of a result's largest element


def find_device() -> torch.device | None:
    """The CPU stands in if `KEEPBIT_BACKEND` sends its tensors a GPU's way."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return torch.empty(0, device=found).device if found or chosen_backend() else None


def describe(device: torch.device) -> list[str]:
    name, build = str(device), f"PyTorch {torch.__version__}"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        name += f": {card.name}, capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    if backend := chosen_backend():
        return [name, build, f"KEEPBIT_BACKEND is {backend}"]
    reason = why_no_kernel(device)
    server = f"the formulas serve, and are slower: {reason}" if reason else "Triton's kernels serve"
    return [name, build, server]


def _agree(found: Sequence[Tensor], wanted: Sequence[Any], tolerance: float = 0.0) -> bool:
    pairs = [(own.detach().cpu(), torch.tensor(other)) for own, other in zip(found, wanted, strict=True)]
    return all(
        own.shape == other.shape and (own - other.to(own.dtype)).abs().max() <= tolerance * other.abs().max()
        for own, other in pairs
    )


def _mask_stream(device: torch.device) -> bool:
    return all(
        bytes(kb.keep_mask(64, p, seed=given, shard=Shard(first + 64, first), device=device).bits.tolist())
        == bytes.fromhex(answer)
        for seed, p, first, answer in KNOWN_MASKS
        for given in (seed, torch.tensor((seed + 2**63) % 2**64 - 2**63, device=device))
    )


def _known_weights(device: torch.device) -> bool:
    x, where = (torch.tensor(array, device=device) for array in (LOGITS, WHERE))
    identity = torch.eye(3).to(device)
    found = kb.masked_softmax(x, where), kb.attention(x, identity, identity, where, scale=1.0)
    return _agree(found, (WEIGHTS, WEIGHTS), 1e-5)


class _Trial:
    """Random numbers that a type can hold, for the CPU in float32 and for the device in that type."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.random = device, dtype, np.random.default_rng(0)

    def draw(self, count: int, *shape: int) -> np.ndarray:
        return torch.tensor(self.random.standard_normal((count, *shape))).to(self.dtype).float().numpy()

    def moved(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array).to(self.device, self.dtype if array.dtype == np.float32 else None)

    def both_passes(
        self, function: Callable[..., Tensor], dy: np.ndarray, *arrays: np.ndarray
    ) -> list[Tensor]:
        tensors = [self.moved(array).requires_grad_(array.dtype == np.float32) for array in arrays]
        y, inputs = function(*tensors), [each for each in tensors if each.requires_grad]
        return [y, *torch.autograd.grad(y, inputs, self.moved(dy).to(y.dtype))]

    def dropout(self) -> bool:
        dy, x = self.draw(2, 9, 1001)
        found = self.both_passes(partial(kb.dropout, p=_P, seed=_SEED), dy, x)
        return _agree(found, [dropout.dropout(each, _P, seed=_SEED) for each in (x, dy)])

    def softmax(self) -> bool:
        dy, x, hiding = self.draw(3, 5, 1000)
        y = softmax.masked_softmax(x, hiding < 1)
        found = self.both_passes(kb.masked_softmax, dy, x, hiding < 1)
        return _agree(found, (y, softmax.masked_softmax_backward(dy, y)), _TOLERANCES[self.dtype])

    def choice(self) -> bool:
        (x, hiding), (dy,) = self.draw(2, 5, 1000), self.draw(1, 5)
        where = hiding < 1
        index = choice.masked_sample(x, where, seed=_SEED)
        wanted = choice.masked_log_prob(x, index, where), choice.masked_log_prob_backward(dy, x, index, where)
        sample = kb.masked_sample(self.moved(x), self.moved(where), seed=_SEED)
        found = self.both_passes(kb.masked_log_prob, dy, x, index, where)
        return _agree([sample], [index]) and _agree(found, wanted, _TOLERANCES[self.dtype])

    def attention(self) -> bool:
        options: Any = {"causal": True, "dropout_p": _P, "seed": _SEED}
        dy, *inputs = self.draw(4, 1, 2, 144, 64)
        gradients = attention.attention_backward(dy, *inputs, **options)
        wanted = attention.attention(*inputs, **options), *gradients
        found = self.both_passes(partial(kb.attention, **options), dy, *inputs)
        return _agree(found, wanted, _TOLERANCES[self.dtype])


def checks(device: torch.device) -> dict[str, Callable[[], bool]]:
    found: dict[str, Callable[[], bool]] = {"mask stream, by known answers": partial(_mask_stream, device)}
    for check in (_Trial.dropout, _Trial.softmax, _Trial.choice, _Trial.attention):
        for dtype in _TOLERANCES:
            name = f"{check.__name__} and its gradient in {str(dtype).removeprefix('torch.')}, by the CPU's"
            found[name] = partial(check, _Trial(device, dtype))
    return found | {"softmax and attention, by known answers": partial(_known_weights, device)}


def _milliseconds(function: Callable[[Tensor], Tensor], x: Tensor) -> float:
    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            torch.autograd.grad(function(x), x, x.detach())
        if not x.is_cpu:
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) / calls

    seconds(1)  # it may compile
    calls = min(int(0.05 / seconds(1)) + 1, 100)
    return 1e3 * median(seconds(calls) for _ in range(3))


def timings(device: torch.device) -> Iterator[str]:
    rows, heads = ((4, 256), (1, 1, 16, 64)) if device.type == "cpu" else ((8192, 4096), (4, 16, 1024, 64))
    where = torch.rand(1, rows[-1], device=device) < 0.8
    own = {
        # With no seed, a device that has no kernels would run PyTorch's own dropout.
        "dropout": lambda x: kb.dropout(x, _P, seed=kb.draw_seed(device=device)),
        "softmax": lambda x: kb.masked_softmax(x, where),
        "attention": lambda x: kb.attention(x, x, x, causal=True, dropout_p=_P),
    }
    stock = {
        "dropout": lambda x: F.dropout(x, _P),
        "softmax": lambda x: x.where(where, -torch.inf).softmax(-1),
        "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=_P, is_causal=True),
    }
    yield "forward plus backward, in bfloat16" + ("; on the CPU they mean nothing" * (device.type == "cpu"))
    for name, shape in {"dropout": rows, "softmax": rows, "attention": heads}.items():
        x = torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
        try:
            ours, other = _milliseconds(own[name], x), _milliseconds(stock[name], x)
            yield f"{name} {shape}: {ours:.3f} ms; PyTorch {other:.3f} ms, or {other / ours:.2f} times that"
        except RuntimeError as error:  # The device may be full, or PyTorch may lack the operator there.
            yield f"{name} {shape}: not timed ({type(error).__name__}: {error})"
