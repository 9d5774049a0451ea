"""`torch.func`."""

import pytest
import torch
from torch.func import functionalize, grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import keepbit.torch as kt
from tests.torch_ops.calls import assert_same, each, saved_by, with_gradients


def _loop(function, *batches):
    return torch.stack([function(*example) for example in zip(*batches, strict=True)])


@each()
def test_vmap_with_one_seed_equals_a_loop(call):
    inputs = call.inputs(batch=(3,))
    last = [tensor.detach().movedim(0, -1).contiguous().requires_grad_() for tensor in inputs]
    y, *gradients = with_gradients(vmap(call.bound(), in_dims=-1), last)
    expected = with_gradients(lambda *batches: _loop(call.bound(), *batches), inputs)
    assert_close((y, *(gradient.movedim(-1, 0) for gradient in gradients)), expected)


@each("dropout_add", "dropout_linear", "masked_softmax", "attention", "headless", "return_mask")
def test_vmap_over_any_one_input(call):
    singles, batches = call.inputs(), call.inputs(batch=(2,))
    for index, batch in enumerate(batches):

        def of_one(x, index=index):
            return call.bound()(*singles[:index], x, *singles[index + 1 :])

        inputs = (*singles[:index], batch, *singles[index + 1 :])
        actual = with_gradients(lambda *_, batch=batch: vmap(of_one)(batch), inputs)
        assert_close(actual, with_gradients(lambda *_, batch=batch: _loop(of_one, batch), inputs))


@each(drops=True)
def test_a_batched_seed_gives_each_example_its_own_mask(call):
    seeds, inputs = torch.tensor([5, -6, 7]), call.inputs(batch=(3,), requires_grad=False)

    def loss(seed, *inputs):
        return call.bound(seed)(*inputs).sin().sum()

    per_example = grad(loss, argnums=1)
    assert_close(vmap(per_example)(seeds, *inputs), _loop(per_example, seeds.tolist(), *inputs))


@each(drops=True)
def test_randomness_decides_for_a_drawn_seed(call):
    inputs = [tensor.expand(6, *tensor.shape) for tensor in call.inputs(requires_grad=False)]
    torch.manual_seed(0)
    same = vmap(call.bound(None), randomness="same")(*inputs)
    assert_close(same, same[:1].expand_as(same))
    different = vmap(call.bound(None), randomness="different")(*inputs)
    assert len(different.unique(dim=0)) > 3
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(call.bound(None))(*inputs)


def test_per_example_gradients_use_each_example_s_drawn_mask():
    def loss(x):
        y = kt.dropout(x)
        return y.sum(), y

    dx, y = vmap(grad(loss, has_aux=True), randomness="different")(torch.ones(4, 64))
    assert len(y.unique(dim=0)) == 4
    assert_same(dx, y)


def test_vmap_over_masks_alone():
    torch.manual_seed(0)
    x, where, lengths = torch.randn(4, 4), torch.rand(3, 4) < 0.7, torch.tensor([0, 2, 9])
    for function in (
        lambda where, length: kt.masked_softmax(x, where, lengths=length),
        lambda where, length: kt.attention(x, x, x, where, lengths=length),
        lambda where, length: kt.apply_mask(x, where[None], 0.5),
    ):
        assert_close(vmap(function)(where, lengths), _loop(function, where, lengths))


def test_vmap_returns_a_bit_mask():
    seeds = torch.tensor([1, 2])
    keep = vmap(lambda seed: kt.dropout(torch.ones(3, 5), seed=seed, return_mask=True)[1])(seeds)
    assert_same(keep.bits, _loop(lambda seed: kt.keep_mask((3, 5), 0.5, seed=seed).bits, seeds))
    assert_same(vmap(kt.BitMask.to_bool)(keep)[1], kt.keep_mask((3, 5), 0.5, seed=2).to_bool())


@each("dropout", "masked_softmax", "attention")
def test_nested_vmap(call):
    inputs, seeds = call.inputs(batch=(2, 3), requires_grad=False), torch.tensor([4, 9])
    actual = vmap(lambda seed, *inputs: vmap(call.bound(seed))(*inputs))(seeds, *inputs)
    assert_close(actual, _loop(lambda seed, *inputs: _loop(call.bound(seed), *inputs), seeds, *inputs))


def test_an_empty_batch_of_seeds():
    y = vmap(lambda x, seed: kt.dropout(x, seed=seed))(torch.ones(0, 5), torch.zeros(0, dtype=torch.int64))
    assert y.shape == (0, 5)


@each()
def test_grad_and_jvp_agree_with_autograd(call):
    inputs = call.inputs()
    expected = torch.autograd.grad(call.bound()(*inputs).sum(), inputs)
    argnums = tuple(range(len(inputs)))
    assert_close(grad(lambda *inputs: call.bound()(*inputs).sum(), argnums)(*inputs), expected)
    tangents = tuple(tensor.detach().cos() for tensor in inputs)
    along = sum((tangent * gradient).sum() for tangent, gradient in zip(tangents, expected, strict=True))
    assert_close(jvp(call.bound(), inputs, tangents)[1].sum(), along)


@each("inplace", "attention")
def test_functionalize(call):
    inputs = call.inputs(requires_grad=False)
    assert_same(functionalize(call.bound())(*inputs), call.bound()(*inputs))


def test_grad_of_attention_holds_no_scores():
    q = torch.ones(2, 37, 4)
    graph = make_fx(grad(lambda q: kt.attention(q, q, q, dropout_p=0.1, seed=0).sum()))(q).graph
    values = [node.meta.get("val") for node in graph.nodes]
    assert max(value.numel() for value in values if isinstance(value, torch.Tensor)) == q.numel()


def test_vmap_with_one_seed_saves_one_mask():
    x = torch.ones(5, 64, requires_grad=True)
    _, saved = saved_by(lambda: vmap(lambda x: kt.dropout(x, seed=1))(x))
    assert [tensor.nbytes for tensor in saved] == [8]


def test_the_hessian_of_lse():
    q = torch.randn(2, 3, 4, dtype=torch.float64)
    ours = torch.func.hessian(lambda a: kt.attention(a, q, q, return_lse=True)[1].square().sum())
    plain = torch.func.hessian(lambda a: (a @ q.mT / 2).logsumexp(-1).square().sum())
    torch.testing.assert_close(ours(q), plain(q))
