"""The simulator against PyTorch, on kernels that owe nothing to keepbit, and then on planted faults."""

import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from tests.gpu.device import needs_simulator
from tests.gpusim import simulate
from tests.gpusim.driver import Device

pytestmark = [needs_simulator, pytest.mark.compiles]
quick = pytest.mark.quick("sm_90")


@pytest.fixture(autouse=True)
def seeded() -> None:
    torch.manual_seed(0)


@triton.jit
def _binary(x, y, out, count, F: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, F(tl.load(x + at, at < count), tl.load(y + at, at < count)), at < count)


@triton.jit
def _add(a, b):
    return a + b


@triton.jit
def _square_less(a, b):
    return tl.inline_asm_elementwise("mul.f32 $0, $1, $1;", "=r,r", [a], tl.float32, True, 1) - b


@triton.jit
def _first(a, b):
    return a


@triton.jit
def _integers(a, b):
    return (a // (b | 1) + a % (b | 1)) ^ (a >> (b & 7)) ^ (tl.maximum(a, b) * b << 3)


@triton.jit
def _library(a, b):
    return libdevice.exp(a) + libdevice.log1p(b) + libdevice.tanh(a) + tl.log(b * b + 1) / tl.sqrt(b * b + 2)


def binary(function: Any, x: Tensor, y: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    out = torch.empty_like(x, dtype=dtype)
    _binary[(triton.cdiv(len(x), 1024),)](x, y, out, len(x), function, **options)
    return out


def any_bits(count: int, dtype: torch.dtype) -> Tensor:
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def assert_equal(actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=quick), torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize("count", [4096, 3001])
def test_sums_and_conversions(dtype: torch.dtype, count: int) -> None:
    x, y, single = any_bits(count, dtype), any_bits(count, dtype), any_bits(count, torch.float32)
    assert_equal(binary(_add, x, y), x + y)
    assert_equal(binary(_first, x, x, torch.float32), x.float())
    assert_equal(binary(_first, single, single, dtype), single.to(dtype))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers(dtype: torch.dtype) -> None:
    a, b = any_bits(2048, dtype), any_bits(2048, dtype)
    quotient = torch.div(a, b | 1, rounding_mode="trunc")
    assert_equal(
        binary(_integers, a, b), (quotient + a.fmod(b | 1)) ^ (a >> (b & 7)) ^ (a.maximum(b) * b << 3)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_libdevice(dtype: torch.dtype) -> None:
    a, b = torch.rand(2, 2048, dtype=dtype) * 9
    expected = a.exp() + b.log1p() + a.tanh() + (b * b + 1).log() / (b * b + 2).sqrt()
    torch.testing.assert_close(binary(_library, a, b), expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


@triton.jit
def _less_largest_exp(a, b):
    return b - tl.max(tl.exp(a))


def test_lanes_that_part_meet_again() -> None:
    a = -1000 * torch.rand(1024, dtype=torch.float64)  # libdevice branches where `exp` underflows
    torch.testing.assert_close(binary(_less_largest_exp, a, a), a - a.exp().max())


def test_fusing_rounds_once() -> None:
    a = torch.rand(1024) + 1
    for fuse, expected in enumerate([a * 0, (a.double() ** 2 - a * a).float()]):
        with simulate(fuse=fuse):
            assert_equal(binary(_square_less, a, a * a), expected)


@triton.jit
def _rows(x, softmax, total, scan, best, length, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    at, inside = row * length + column, column < length
    values = tl.load(x + at, inside, -float("inf"))
    tl.store(softmax + at, tl.softmax(values), inside)
    whole = tl.where(inside, values * 100, 0).to(tl.int32)
    tl.store(total + row, tl.sum(whole))
    tl.store(scan + at, tl.cumsum(whole), inside)
    tl.store(best + row, tl.argmax(values, 0))


def rows(length: int = 1000) -> None:
    x = torch.randn(3, length)
    softmax, scan, (total, best) = torch.empty_like(x), x.long(), torch.empty(2, 3, dtype=torch.int64)
    _rows[(3,)](x, softmax, total, scan, best, length, triton.next_power_of_2(length))
    whole = (x * 100).int()
    torch.testing.assert_close(softmax, x.softmax(1), rtol=2e-6, atol=0)
    assert_equal([total, scan, best], [whole.sum(1), whole.cumsum(1), x.argmax(1)])


@pytest.mark.parametrize("length", [5, 1000, 4096])
@pytest.mark.parametrize("reverse", [0, 1])
def test_softmax_reduction_and_scan(length: int, reverse: int) -> None:
    with simulate(reverse=reverse):
        rows(length)


def test_skew_moves_approximate_results() -> None:
    with simulate(skew=200), pytest.raises(AssertionError):
        rows()


@triton.jit
def _random(words, uniform, seed):
    at = tl.arange(0, 512)
    tl.store(words + at, tl.randint(seed, at))
    tl.store(uniform + at, tl.rand(seed, at))


@quick
def test_philox() -> None:
    def first_word(key: int, counter: int) -> int:
        a, b, c, d, low, high = counter, 0, 0, 0, key % 2**32, key >> 32
        for _ in range(10):
            (h0, l0), (h1, l1) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
            a, b, c, d = h1 ^ b ^ low, l1, h0 ^ d ^ high, l0
            low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
        return a

    words, uniform = torch.empty(512, dtype=torch.int32), torch.empty(512)
    _random[(1,)](words, uniform, 2**40 + 7)
    assert first_word(0, 0) == 0x6627E8D5  # Random123's known answer
    assert [word % 2**32 for word in words.tolist()] == [first_word(2**40 + 7, at) for at in range(512)]
    torch.testing.assert_close(uniform, words.maximum(~words) / 2**31)


@triton.jit
def _matmul(a, b, c, out, K, a_row, a_step, b_step, b_column, BK: tl.constexpr, PRECISION: tl.constexpr):
    """`relu(a @ b) @ c`. The second product takes its left side from registers."""
    m, n, k = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 64), tl.arange(0, BK)
    total = tl.zeros((64, 64), tl.float32)
    for first in range(0, K, BK):
        left = tl.load(a + m * a_row + (first + k)[None, :] * a_step, (first + k)[None, :] < K, 0)
        right = tl.load(
            b + (first + k)[:, None] * b_step + n[None, :] * b_column, (first + k)[:, None] < K, 0
        )
        total = tl.dot(left, right, total, input_precision=PRECISION)
    last = tl.load(c + n[:, None] * 64 + n[None, :])
    result = tl.dot(tl.maximum(total, 0).to(last.dtype), last, input_precision=PRECISION)
    tl.store(out + m * 64 + n[None, :], result)


def matmul(
    dtype: torch.dtype = torch.float16, step: int = 32, flip: bool = False, precision: str = "tf32"
) -> None:
    # Small integers make every product and sum exact.
    a, b, c = (torch.randint(-2, 3, shape).to(dtype) for shape in [(128, 208), (208, 64), (64, 64)])
    a, b = (each.T.contiguous().T if flip else each for each in (a, b))
    out = torch.empty(128, 64, dtype=dtype)
    _matmul[(2,)](a, b, c, out, 208, *a.stride(), *b.stride(), step, precision, num_stages=3)
    assert_equal(out, ((a.double() @ b.double()).relu() @ c.double()).to(dtype))


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    ("dtype", "step", "precision"),
    [(torch.float16, 16, "tf32"), (torch.float16, 32, "tf32"), (torch.bfloat16, 64, "tf32"),
     (torch.float32, 32, "tf32"), (torch.float32, 16, "ieee")],
    ids=str,
)  # fmt: skip
def test_pipelined_matmul(dtype: torch.dtype, step: int, precision: str, flip: bool) -> None:
    matmul(dtype, step, flip, precision)


def add() -> None:
    x = torch.randn(4096)
    assert_equal(binary(_add, x, x), x + x)


@pytest.mark.parametrize(
    ("run", "pattern", "replacement", "symptom"),
    [
        (add, r"add(\.rn)?\.f32", "frob.f32", "unknown instruction frob"),
        (add, r"add(\.rn)?\.f32", "add.odd.f32", "unknown instruction add.odd"),
        (add, r"(ld\.global.*)\+ 0 \]", r"\1+ 4 ]", "misaligned"),
        (add, r"(st\.global.*)\+ 0 \]", r"\1+ 16 ]", "outside every tensor"),
        (add, r"add(\.rn)?\.f32.*;", "", "not equal"),  # leaves registers unset
        (add, r"\bret;", "$again: bra $again;", "no end"),
        (rows, r"(mov\.\w+\s+%\w+, )global_smem", r"\g<1>65536", "out of range"),
        (rows, r"bar\.sync\s+0;", "", "race"),
        (rows, r"st\.shared.*;", "mov.b32 _, 0;", "not close"),
        (rows, r"\bret;", "{ .reg .pred q; setp.eq.u32 q, %warpid, 1; @q bar.sync 0; } ret;", "deadlock"),
        (rows, r"\bret;", "{ .reg .pred q; setp.eq.u32 q, %laneid, 1; @q bar.sync 0; } ret;", "deadlock"),
        (matmul, r"cp\.async\.wait_group.*;", "", "not equal"),
        (matmul, r"bar\.sync\s+0;", "", "race"),
    ],
)
@quick
def test_planted_faults(
    simulator: Device, run: Callable[[], None], pattern: str, replacement: str, symptom: str
) -> None:
    run()
    planted = {function: re.sub(pattern, replacement, text) for function, text in simulator.sources.items()}
    raises = pytest.raises((RuntimeError, AssertionError), match=symptom)
    with mock.patch.dict(simulator.sources, planted), simulate(max_steps=10**5), raises:
        run()


@quick
def test_a_grid_past_the_limits() -> None:
    x = torch.empty(512)
    with pytest.raises(RuntimeError, match="past CUDA's limits"):
        _random[(1, 65536)](x, x, 7)
