"""Dropout, masked softmax and attention on a CUDA device, beside a device copy and PyTorch."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import keepbit.torch as kb
from keepbit.torch._runtime.backend import why_no_kernel

from .harness import Figure, Race, Report, Skip, at_least, check_agreement, duration, race, times

P = 0.1
SEED = 7
DEVICE = "cuda"
TENSOR_BYTES = 2**28
WIDTH = 4096
ROW_LENGTHS = (128, 1024, 8192, 32768, 131072)
SEQUENCES = 8
TYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
TOKENS = (512, 1024, 2048, 4096, 8192)
BATCH_TOKENS, HEADS, HEAD_SIZE = 16384, 16, 64
FLASH = "FlashAttention 2"
BACK_ENDS = {
    FLASH: SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}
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
        agree("dropout's gradient", *torch.autograd.grad(kb.dropout(x, P, seed=SEED), x, dy), kept(dy))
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


def pytorchs_attention(back_end: SDPBackend, *inputs: torch.Tensor, **options: object) -> torch.Tensor:
    with sdpa_kernel(back_end):
        return F.scaled_dot_product_attention(*inputs, **options)


def can_run(call: Callable[[], object]) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns of each back end that it passes over
            call()
    except RuntimeError as error:
        if "No available kernel" not in str(error) and "No viable backend" not in str(error):
            raise
        return False
    return True


def attention_steps(tokens: int, causal: bool) -> dict[str, Callable[[], object]]:
    """Forward plus backward: by each contender that takes the call, and as "name, p=0" without dropout."""
    shape = (BATCH_TOKENS // tokens, tokens, HEADS, HEAD_SIZE)
    *inputs, dy = (torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).transpose(1, 2) for _ in range(4))
    inputs = [each.requires_grad_() for each in inputs]

    def step(function: Callable[..., torch.Tensor], p: float) -> tuple[torch.Tensor, ...]:
        out = function(*inputs, dropout_p=p, is_causal=causal)
        return out, *torch.autograd.grad(out, inputs, dy)

    own = kb.scaled_dot_product_attention
    for actual, expected in zip(step(own, 0.0), step(F.scaled_dot_product_attention, 0.0), strict=True):
        agree("attention", actual, expected)
    rivals = {name: partial(pytorchs_attention, back_end) for name, back_end in BACK_ENDS.items()}
    steps = {name: partial(step, rival, P) for name, rival in rivals.items()}
    steps = {name: call for name, call in steps.items() if can_run(call)}
    if FLASH in steps:
        steps[f"{FLASH}, p=0"] = partial(step, rivals[FLASH], 0.0)
    return steps | {"keepbit": partial(step, own, P), "keepbit, p=0": partial(step, own, 0.0)}


def attention(report: Report) -> None:
    table = report.table(
        "Attention on the GPU",
        ["tokens", "keepbit", "PyTorch's best", "its time / keepbit", "dropout's share", f"in {FLASH}"],
        f"Forward plus backward, in bfloat16, with p={P}, {HEADS} heads of {HEAD_SIZE} and {BATCH_TOKENS:,} "
        "tokens a batch. Beyond the target, the aim is 1.15x. Dropout's share is the time that p=0 saves.",
    )

    def dropouts_share(result: Race, name: str) -> Figure | None:
        return Figure(100 * (1 - result.ratio(f"{name}, p=0", name)), "%") if name in result.rounds else None

    for causal in (False, True):
        for tokens in TOKENS:
            if table.wants(label := f"{tokens:,}{', causal' * causal}"):
                result = race_queued(attention_steps(tokens, causal))
                best = min(BACK_ENDS.keys() & result.rounds.keys(), key=result.seconds)
                table.add(
                    label,
                    duration(result.seconds("keepbit")),
                    best,
                    times(result.ratio(best, "keepbit"), at_least(1)),
                    dropouts_share(result, "keepbit"),
                    dropouts_share(result, FLASH),
                )


def run(report: Report) -> None:
    if not torch.cuda.is_available():
        raise Skip("no CUDA device")
    if reason := why_no_kernel(torch.device(DEVICE)):  # the namesakes would race PyTorch against itself
        raise Skip(reason)
    report.devices.append(torch.cuda.get_device_name())
    torch.manual_seed(0)
    dropout(report)
    dropout_add(report)
    softmax(report)
    attention(report)
