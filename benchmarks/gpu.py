"""Dropout and masked softmax on a CUDA device, beside a device copy and PyTorch."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F

import keepbit.torch as kb

from .harness import Figure, Race, Report, Skip, at_least, check_agreement, duration, race, times

P = 0.1
SEED = 7
DEVICE = "cuda"
TENSOR_BYTES = 2**28
WIDTH = 4096
ROW_LENGTHS = (128, 1024, 8192, 32768, 131072)
SEQUENCES = 8
TYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
QUEUED_CALLS = 20  # Enough that the wait for the first launch does not show.


def race_queued(contenders: Mapping[str, Callable[[], object]]) -> Race:
    def queue(call: Callable[[], object]) -> None:
        for _ in range(QUEUED_CALLS):
            call()

    queued = {name: partial(queue, call) for name, call in contenders.items()}
    rounds = race(queued, rounds=5, synchronize=torch.cuda.synchronize).rounds
    return Race({name: [seconds / QUEUED_CALLS for seconds in turns] for name, turns in rounds.items()})


def randn(dtype: torch.dtype, *tail: int) -> torch.Tensor:
    """A tensor of `TENSOR_BYTES`, whose last axes are `tail`."""
    return torch.randn(TENSOR_BYTES // dtype.itemsize, dtype=dtype, device=DEVICE).view(-1, *tail)


def copy_of(x: torch.Tensor) -> Callable[[], object]:
    return partial(torch.empty_like(x).copy_, x.detach())


def share_of_copy(result: Race, target: int) -> Figure:
    return Figure(100 * result.ratio("copy", "keepbit"), "%", at_least(target))


def compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    torch.compiler.reset()  # or the shapes of earlier rows would use up the limit on recompiling
    return torch.compile(function, dynamic=False, fullgraph=True)


def agree(name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    check_agreement(name, actual, expected, tolerance=16 * torch.finfo(actual.dtype).eps)


def kept(x: torch.Tensor) -> torch.Tensor:
    return x * kb.keep_mask(x.shape, P, seed=SEED, device=x.device).to_bool() / (1 - P)


def dropout(report: Report) -> None:
    table = report.table(
        "Dropout on the GPU",
        ["work", "keepbit", "share of a copy's speed", "F.dropout / keepbit"],
        "Tensors of 2^28 bytes, p=0.1, with the seed's draw. A copy moves the same data but for the mask.",
    )
    for name, dtype in TYPES.items():
        x, dy = randn(dtype, WIDTH).requires_grad_(), randn(dtype, WIDTH)
        agree("dropout", kb.dropout(x, P, seed=SEED), kept(x))
        forward = {"keepbit": partial(kb.dropout, x, P), "torch": partial(F.dropout, x, P)}
        backward = {
            who: partial(torch.autograd.grad, call(), x, dy, retain_graph=True)
            for who, call in forward.items()
        }
        for way, contenders in {"forward": forward, "backward": backward}.items():
            if table.wants(label := f"{way}, {name}"):
                result = race_queued({**contenders, "copy": copy_of(x)})
                table.add(
                    label,
                    duration(result.seconds("keepbit")),
                    share_of_copy(result, 85),
                    times(result.ratio("torch", "keepbit"), at_least(1)),
                )


def beside_pytorch(result: Race, eager_target: float | None) -> tuple[Figure, Figure]:
    eager = times(result.ratio("eager", "keepbit"), None if eager_target is None else at_least(eager_target))
    return eager, times(result.ratio("compiled", "keepbit"), at_least(1))


def dropout_add(report: Report) -> None:
    table = report.table(
        "dropout_add with bias on the GPU", ["type", "keepbit", "eager / keepbit", "compiled / keepbit"]
    )

    def plain(x: torch.Tensor, residual: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return residual + F.dropout(x + bias, P)

    for name, dtype in TYPES.items():
        if not table.wants(name):
            continue
        x, residual = randn(dtype, WIDTH).requires_grad_(), randn(dtype, WIDTH)
        bias = torch.randn(WIDTH, dtype=dtype, device=DEVICE)
        fused = partial(kb.dropout_add, x, residual, P, bias=bias)
        agree("dropout_add", fused(seed=SEED), residual + kept(x + bias))
        rivals = {"eager": plain, "compiled": compiled(plain)}
        result = race_queued(
            {"keepbit": fused, **{who: partial(call, x, residual, bias) for who, call in rivals.items()}}
        )
        table.add(name, duration(result.seconds("keepbit")), *beside_pytorch(result, 1.5))


def softmax(report: Report) -> None:
    table = report.table(
        "Masked softmax on the GPU",
        ["rows", "keepbit", "share of a copy's speed", "eager / keepbit", "compiled / keepbit"],
        f"Forward, with a bool mask that hides a fifth of the keys of each of {SEQUENCES} sequences.",
    )

    def plain(x: torch.Tensor, where: torch.Tensor) -> torch.Tensor:
        return x.masked_fill(~where, -torch.inf).softmax(-1)

    for name, dtype in TYPES.items():
        for length in ROW_LENGTHS:
            if not table.wants(label := f"{length:,} long, {name}"):
                continue
            x = randn(dtype, length).view(SEQUENCES, -1, length)
            where = torch.rand(SEQUENCES, 1, length, device=DEVICE) < 0.8
            calls = {"keepbit": kb.masked_softmax, "eager": plain, "compiled": compiled(plain)}
            agree("masked softmax", kb.masked_softmax(x, where), plain(x, where))
            result = race_queued(
                {"copy": copy_of(x), **{who: partial(f, x, where) for who, f in calls.items()}}
            )
            share = share_of_copy(result, 80 if length <= 32768 else 60)
            table.add(label, duration(result.seconds("keepbit")), share, *beside_pytorch(result, None))


def run(report: Report) -> None:
    if not torch.cuda.is_available():
        raise Skip("no CUDA device")
    report.devices.append(torch.cuda.get_device_name())
    torch.manual_seed(0)
    dropout(report)
    dropout_add(report)
    softmax(report)
