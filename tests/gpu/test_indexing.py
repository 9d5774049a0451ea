"""Offsets past 2**31, and more programs than one launch holds."""

import pytest
import torch
import triton
import triton.language as tl

import keepbit.torch as kb
from keepbit._gpu import launch
from keepbit._gpu.softmax.rows import Form, open_span
from keepbit._gpu.walks import Rows, Walk, row_walk
from keepbit._strides import replay
from tests.gpu.device import DEVICE

pytestmark = pytest.mark.compiles

FAR = 2**31 + 5


def operators(x):
    return [
        kb.dropout(x, 0.3, seed=1),
        kb.dropout_add(x, x, 0.3, bias=x, seed=1, shared_axes=0),
        kb.apply_mask(x, x > 0, 0.3),
        kb.masked_softmax(x, bias=x, causal="lower_right"),
        kb.masked_log_softmax(x, axis=0),
        kb.attention(x, x, x, dropout_p=0.3, seed=1),
    ]


@pytest.fixture(scope="module")
def storage():
    """4 GB, of which the CPU only ever maps a few pages."""
    yield torch.empty(FAR + 64, dtype=torch.float16, device=DEVICE)
    torch.cuda.empty_cache()


@pytest.mark.parametrize("strides", [(FAR, 1), (1, FAR // 19 + 1)], ids=["far rows", "far columns"])
@pytest.mark.interpreted
def test_offsets_past_2_to_the_31(rng, storage, strides):
    values = torch.from_numpy(rng.standard_normal((2, 20))).to(storage)
    spread = storage.as_strided(values.shape, strides).copy_(values)
    torch.testing.assert_close(operators(spread), operators(values))


@triton.jit
def _store_first_row(out, first_program: tl.int64, row_count, FORM: tl.constexpr):
    span = open_span(first_program, out, row_count, 1, FORM)
    tl.store(out.pointer, span.sheet * row_count + tl.min(span.row))


@pytest.mark.interpreted
def test_the_last_tile_of_just_under_2_to_the_31_rows():
    out, rows = torch.zeros((), dtype=torch.int64, device=DEVICE), 1024
    form = Form(rows, 1, True, 1, tl.int64, tl.float32, packed=False, step=1.0, log=False, banded=False)
    _store_first_row[(1,)](Rows(out, row_walk(Walk((1,), (0,)), 0, 0)), 2**31 // rows - 1, 2**31 - 1, form)
    assert out.item() == 2**31 - rows


@pytest.mark.interpreted
def test_a_grid_beyond_the_limit_takes_several_launches(rng, monkeypatch, launches):
    x = torch.from_numpy(rng.standard_normal((3, 3000))).to(DEVICE, torch.float32).requires_grad_()

    def results():
        y = kb.dropout(kb.masked_softmax(x), seed=1)
        return y, *torch.autograd.grad(y, x, x), kb.keep_mask(x.shape, 0.5, seed=1, device=DEVICE).bits

    expected = results()
    assert len(launches) == 5
    monkeypatch.setattr(launch, "MAX_PROGRAMS", 2)
    replay.forget()
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    assert len(launches) == 5 + 10
