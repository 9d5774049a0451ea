"""A call that has passed its checks is not checked again, so nothing that it differs in may go unseen."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import keepbit.torch as kt
from keepbit._strides import replay
from keepbit.torch._functions.dropout import DROPOUT
from tests import reference
from tests.torch_ops.calls import assert_same, each, with_gradients


@each()
def test_a_repeated_call_gives_the_first_ones_result_and_gradients(call):
    first, *later = (with_gradients(call.bound(), call.inputs(7)) for _ in range(3))
    assert_same(later, [first, first])


def test_a_repeated_call_is_not_checked_or_prepared_again(monkeypatch):
    x = torch.ones(11, 13, requires_grad=True)
    kt.dropout(x, 0.3)
    monkeypatch.setattr(DROPOUT, "prepare", None)
    monkeypatch.setattr("keepbit.torch._functions.dropout.check_mask_box", None)
    assert not torch.equal(kt.dropout(x, 0.3), kt.dropout(x, 0.3))


def test_a_tensor_that_is_passed_twice_is_not_prepared_again(monkeypatch):
    x = torch.ones(5, 7)
    first = kt.dropout_add(x, x, 0.3, seed=1)
    monkeypatch.setattr(DROPOUT, "prepare", None)
    assert torch.equal(kt.dropout_add(x, x, 0.3, seed=1), first)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"axis": 1}, {"axis": True}),
        ({"axis": np.int64(0)}, {"axis": np.float64(0)}),
        ({"window": (1, 2)}, {"window": (1.0, 2)}),
        ({"where": torch.ones(4, dtype=torch.bool)}, {"where": torch.ones(4)}),
    ],
)
def test_a_bad_argument_is_refused_after_an_equal_good_one(good, bad):
    kt.masked_softmax(torch.ones(4, 4), **good)
    with pytest.raises(TypeError):
        kt.masked_softmax(torch.ones(4, 4), **bad)


def test_a_bad_seed_is_refused_after_a_good_one():
    kt.dropout(torch.ones(9), 0.5, seed=1)
    with pytest.raises(ValueError, match="seed is"):
        kt.dropout(torch.ones(9), 0.5, seed=2**64)


def test_tensors_of_one_shape_each_get_their_own_result():
    x = torch.arange(64.0).view(8, 8)
    for seed, alike in enumerate(
        [x, x.T, x.double(), x[:1].expand(8, 8), torch._neg_view(x), x.repeat(2, 1)[8:]] * 2
    ):
        expected = reference.dropout(alike.resolve_neg().numpy(), 0.5, seed=seed)
        assert np.array_equal(kt.dropout(alike, 0.5, seed=seed), expected)


def test_gradients_of_other_layouts_each_get_their_own_result():
    x = torch.ones(8, 8, requires_grad=True)
    y, dy = kt.dropout(x, 0.5), torch.arange(64.0).view(8, 8)
    for alike in (dy, dy, dy.T, dy[:1].expand(8, 8), torch._neg_view(dy)):
        assert torch.equal(torch.autograd.grad(y, x, alike, retain_graph=True)[0], y * alike)


def test_each_mode_is_seen_after_a_plain_call():
    q = torch.ones(1, 2, 4, 8, requires_grad=True)
    assert kt.attention(q, q, q).requires_grad
    with torch.no_grad():
        assert not kt.attention(q, q, q).requires_grad
    with FlopCounterMode(display=False) as counter:
        kt.attention(q, q, q)
    assert counter.get_total_flops() > 0
    half = q.detach().bfloat16()
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert kt.attention(q, q, q).dtype == kt.attention(half, half, half).dtype == dtype


@each()
def test_a_tracer_sees_a_call_that_has_run_plainly(call):
    def step(*inputs):
        return with_gradients(call.bound(), inputs)

    inputs = call.inputs(7)
    for _ in range(2):
        step(*inputs)
    graph, others = make_fx(step)(*inputs), [(x.detach() * 2).requires_grad_() for x in inputs]
    assert_same(graph(*others), step(*others))


def test_a_fake_mode_sees_a_call_that_has_run_plainly():
    x = torch.ones(3, 5)
    kt.masked_softmax(x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert isinstance(kt.masked_softmax(x), FakeTensor)


def test_storage_that_is_freed_after_a_first_call_is_refused():
    x = torch.ones(64)
    kt.dropout(x, 0.5)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        kt.dropout(x, 0.5)


def strided(shape, order, steps, dtype=torch.float32):
    """A step of 0 broadcasts its axis, and one of 2 leaves gaps."""
    strides, stride = [0] * len(shape), 1
    for axis in order:
        strides[axis], stride = stride * steps[axis], stride * max(shape[axis], 1) * max(steps[axis], 1)
    return torch.ones(stride, dtype=dtype).as_strided(shape, strides)


@given(st.data(), st.lists(st.integers(0, 3), max_size=4))
def test_a_result_lies_as_the_compiler_is_told(data, shape):
    order = data.draw(st.permutations(range(len(shape))))
    x = strided(shape, order, [data.draw(st.sampled_from([0, 1, 1, 2])) for _ in shape])
    assert kt.dropout(x, 0.5).stride() == torch.empty_like(x).stride()
    assert (
        kt.dropout_add(x, torch.ones((), dtype=torch.float64), 0.5).stride() == torch.empty_like(x).stride()
    )


@each()
def test_a_replayed_call_gives_what_a_freshly_prepared_one_does(call):
    sizes = (5, 6, 7, 33, 64, 4, 70)
    replayed = [with_gradients(call.bound(), call.inputs(size)) for size in sizes]
    for size, found in zip(sizes, replayed, strict=True):
        replay.forget()
        assert_same(found, with_gradients(call.bound(), call.inputs(size)))


def test_a_new_shape_is_neither_checked_nor_planned_again(monkeypatch):
    def step(batch, length):
        q, k, v = (torch.ones(batch, length, 2, 16, requires_grad=True).transpose(1, 2) for _ in range(3))
        y = kt.attention(q, k, v, lengths=torch.full((batch,), length - 1), dropout_p=0.1)
        kt.masked_softmax(kt.dropout(y, 0.1)).sum().backward()

    step(4, 40), step(8, 41)
    for name in ("_cpu.attention.launch", "_cpu.dropout.launch", "_cpu.softmax.launch"):
        monkeypatch.setattr(f"keepbit.{name}.make_program", None)
    monkeypatch.setattr("keepbit.torch._functions.attention.check_attention", None)
    for length in range(42, 60):
        step(12, length)


def test_a_misfit_is_refused_after_good_calls_of_its_kind():
    for length in (5, 6, 7):
        kt.attention(torch.ones(2, length, 4), torch.ones(2, length + 3, 4), torch.ones(2, length + 3, 4))
    state = torch.get_rng_state()
    with pytest.raises(ValueError, match="same heads and keys"):
        kt.attention(torch.ones(2, 5, 4), torch.ones(2, 9, 4), torch.ones(2, 8, 4))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_rate_in_a_tensor_is_read_at_each_call():
    p, x = torch.tensor(0.5), torch.ones(99)
    assert kt.dropout(x, p).max() == 2
    assert kt.dropout(x, p.fill_(0.75)).max() == 4
