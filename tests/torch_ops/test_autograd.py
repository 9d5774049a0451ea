"""What backward keeps; writes in place; checkpointing, autocast, inference mode and the profiler."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import keepbit.torch as kt
from tests.torch_ops.calls import assert_same, each, saved_by, with_gradients


def _saved_bytes(function, *given):
    """The sizes of what backward keeps, other than `given`."""
    _, saved = saved_by(function)
    known = {tensor.data_ptr() for tensor in given}
    return [tensor.untyped_storage().nbytes() for tensor in saved if tensor.data_ptr() not in known]


def test_dropout_keeps_one_bit_a_mask_element():
    x = torch.ones(7, 11, 13, requires_grad=True)
    assert _saved_bytes(lambda: kt.dropout(x)) == [126]
    assert _saved_bytes(lambda: kt.dropout(x.mT)) == [126]
    assert _saved_bytes(lambda: kt.dropout(x + 0, inplace=True)) == [126]
    assert _saved_bytes(lambda: kt.dropout_add(x, x, 0.5, bias=x[0])) == [126]
    assert _saved_bytes(lambda: kt.dropout1d(x)) == [10]
    assert _saved_bytes(lambda: kt.drop_path(x, 0.5, scale_by_keep=False)) == [1]
    assert _saved_bytes(lambda: kt.apply_mask(x, (x[0, 0] > 0).expand(x.shape), 0.5)) == [2]


def test_no_bits_are_kept_that_nothing_needs():
    x, frozen = torch.ones(9, 9, requires_grad=True), torch.ones(9, 9)
    assert _saved_bytes(lambda: kt.dropout_add(frozen, x, 0.5)) == []
    assert _saved_bytes(lambda: kt.dropout_add(x, x, 0.5, training=False)) == []
    assert _saved_bytes(lambda: kt.dropout_linear(frozen, frozen, x[0], p=0.5)) == []


def test_dropout_linear_keeps_the_input_as_it_came_and_only_if_the_weight_needs_it():
    x, weight = torch.ones(8, 16, dtype=torch.bfloat16, requires_grad=True), torch.ones(4, 16)
    assert _saved_bytes(lambda: kt.dropout_linear(x, weight, p=0.5), weight) == [16]
    weight.requires_grad_()
    assert _saved_bytes(lambda: kt.dropout_linear(x, weight, p=0.5), x, weight) == [16]
    assert _saved_bytes(lambda: kt.dropout_linear(x, weight, p=0.0), x, weight) == []


@pytest.mark.parametrize("shape", [(6,), (5, 6), (2, 5, 6), (0, 6)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_dropout_linear_equals_its_unfused_form(shape, dtype, autocast):
    torch.manual_seed(0)
    inputs = [
        x.requires_grad_() for x in (torch.randn(shape, dtype=dtype), torch.randn(3, 6), torch.randn(3))
    ]

    @torch.autocast("cpu", enabled=autocast)
    def fused(x, weight, bias):
        return kt.dropout_linear(x, weight, bias, p=0.3, seed=1).relu_()

    @torch.autocast("cpu", enabled=autocast)
    def unfused(x, weight, bias):
        return F.linear(kt.dropout(x.to(weight.dtype), 0.3, seed=1), weight, bias).relu_()

    assert_close(with_gradients(fused, inputs), with_gradients(unfused, inputs))


@pytest.mark.parametrize("shapes", [((5, 6), (6, 3), (3,)), ((5, 6), (6,), ()), ((5, 6), (3, 6), (4,))])
def test_dropout_linear_shows_shapes_that_do_not_fit(shapes):
    with pytest.raises(ValueError, match=r"\(6, 3\)|\(6,\)|\(4,\).*\(3, 6\)"):
        kt.dropout_linear(*map(torch.ones, shapes), p=0.5)


def test_attention_keeps_its_inputs_the_output_the_seed_and_two_numbers_a_query():
    q, k, v = (torch.ones(2, 3, 50, 4, requires_grad=True) for _ in range(3))
    where = torch.ones(50, dtype=torch.bool)
    sizes = _saved_bytes(lambda: kt.attention(q, k, v, where, dropout_p=0.1), q, k, v, where)
    assert sorted(sizes) == [8, 2 * 3 * 50 * 2 * 4, q.nbytes]


def test_a_seed_tensor_may_be_stepped_before_backward():
    v, seed = torch.eye(9, requires_grad=True), torch.tensor(1)
    weights = kt.attention(torch.zeros(9, 2), torch.zeros(9, 2), v, dropout_p=0.5, seed=seed)
    seed += 1
    weights.trace().backward()
    assert_close(v.grad, weights.mT)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
def test_attention_s_axes_lie_in_q_s_order(order):
    q = torch.empty_permuted((2, 4, 6, 8), order).normal_()[:, :, ::2]
    out = kt.attention(q, torch.ones(1, 2, 5, 8), torch.ones(2, 2, 5, 7))
    assert out.permute(order).is_contiguous()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_write_in_place_is_noticed_by_an_earlier_operator(requires_grad):
    weight = torch.ones(9, requires_grad=True)
    x = torch.ones(9, requires_grad=requires_grad) + 0
    product = (weight * x).sum()
    assert kt.dropout(x, inplace=True) is x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_in_place_on_a_view_reaches_its_base():
    x = torch.ones(4, 64, requires_grad=True)
    base = x + 0
    _, keep = kt.dropout(base[1::2].mT, inplace=True, return_mask=True)
    base.sum().backward()
    assert_same(base[1::2].mT, 2.0 * keep.to_bool())
    assert_same(x.grad, base)


def test_what_may_not_be_written_is_left_as_it_was():
    leaf = torch.ones(64, requires_grad=True)
    with torch.inference_mode():
        inference = torch.ones(64)
    for x in (leaf, leaf[1:], (leaf + 0).chunk(2)[0], inference):
        with pytest.raises(RuntimeError, match=r"(?i)in-?place"):
            kt.dropout(x, inplace=True)
        assert x.all()
    for x in (torch.ones(8).expand(8, 8), torch.ones(64).unfold(0, 8, 4)):
        with pytest.raises(ValueError, match="overlaps itself"):
            kt.dropout(x, inplace=True)
        assert x.all()


def _selective(function, *inputs):
    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)

    return checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts)


def _forward_alone_under_a_mode(function, *inputs):
    with FlopCounterMode(display=False):
        return checkpoint(function, *inputs, use_reentrant=False)


@each()
def test_every_kind_of_checkpoint_gives_the_same_gradients(call):
    def gradients(run):
        torch.manual_seed(0)
        inputs = call.inputs()
        run(lambda *inputs: call.bound(None)(*inputs).sin(), *inputs).sum().backward()
        return [x.grad for x in inputs], torch.get_rng_state()

    expected = gradients(lambda function, *inputs: function(*inputs))
    assert_same(gradients(lambda *arguments: checkpoint(*arguments, use_reentrant=True)), expected)
    assert_same(gradients(lambda *arguments: checkpoint(*arguments, use_reentrant=False)), expected)
    assert_same(gradients(_selective), expected)
    assert_same(gradients(_forward_alone_under_a_mode), expected)


@each()
def test_draws_and_masks_do_not_depend_on_the_grad_mode(call):
    results = []
    for inference, grad in [(False, True), (False, False), (True, False), (True, True)]:
        inputs = call.inputs()
        torch.manual_seed(0)
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            results.append((call.bound(None)(*inputs), torch.get_rng_state()))
    assert_same(results[1:], [results[0]] * 3)
    assert [y.requires_grad for y, _ in results] == [True, False, False, False]


def test_inference_mode_records_no_write_under_enable_grad():
    x = torch.ones(64, requires_grad=True) * 2
    node = x.grad_fn
    with torch.inference_mode(), torch.enable_grad():
        kt.dropout(x, inplace=True, seed=1)
    assert x.grad_fn is node and x.unique().tolist() == [0, 4]


@each()
def test_autocast_lowers_only_the_matrix_products(call):
    inputs = call.inputs(dtype=torch.float32)
    y, *gradients = with_gradients(torch.autocast("cpu")(call.bound()), inputs)
    expected, *expected_gradients = with_gradients(call.bound(), inputs)
    if call.name in ("dropout_linear", "no_bias", "attention", "headless", "sdpa", "varlen", "capped"):
        assert y.dtype == (torch.float32 if call.name == "capped" else torch.bfloat16)  # it adds lse
        for found, wanted in zip((y, *gradients), (expected, *expected_gradients), strict=True):
            assert (found - wanted).norm() <= 0.01 * wanted.norm()
    else:
        assert_same((y, gradients), (expected, expected_gradients))
    with torch.autocast("cpu"):
        assert call.bound()(*call.inputs()).dtype == torch.float64


def test_autocast_does_not_expand_a_broadcast_cache():
    q, cache = torch.randn(64, 2, 3, 8, requires_grad=True), torch.randn(1, 2, 500, 8)
    k = cache.expand(64, -1, -1, -1)
    with torch.autocast("cpu"):
        assert max(_saved_bytes(lambda: kt.attention(q, k, k))) == cache.nbytes // 2
        assert torch.equal(kt.attention(q, k, k), kt.attention(q, k.contiguous(), k.contiguous()))


@pytest.mark.parametrize("seed", [2**63 - 1, 2**63, 2**64 - 1])
@each(drops=True)
def test_the_profiler_can_record_any_seed(call, seed):
    expected = with_gradients(call.bound(seed), call.inputs())
    with torch.profiler.profile(record_shapes=True, profile_memory=True, with_flops=True):
        assert_same(with_gradients(call.bound(seed), call.inputs()), expected)
