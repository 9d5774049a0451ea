"""`MaskedCategorical`, and sampling under PyTorch's machinery."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Independent, kl_divergence

import keepbit.torch as kt
from tests.torch_ops.calls import saved_by

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(2, 3, 4, 9, dtype=torch.float64, generator=GENERATOR)
WHERE = (torch.rand(3, 4, 9, generator=GENERATOR) < 0.6) | (torch.arange(9) == 2)


def pair(x, where=WHERE, packed=False):
    ours = kt.MaskedCategorical(
        x.masked_fill(~where, torch.nan), kt.BitMask.from_bool(where) if packed else where, temperature=2.0
    )
    return ours, Categorical(logits=x.masked_fill(~where, -1e9) / 2)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("where", [WHERE, WHERE[0, 0]], ids=["each row", "all rows"])
def test_it_is_a_categorical_with_a_filled_mask(where, packed):
    x, y = X.clone().requires_grad_(), Y.clone().requires_grad_()
    values = pair(x, where)[1].sample((5, 2))
    results = []
    for p, q in zip(pair(x, where, packed), pair(y, where, packed), strict=True):
        plain, wide = Categorical(logits=y), p.expand((2, 3, 4))
        found = [p.log_prob(values), p.log_prob(torch.tensor(2.0)), p.entropy(), p.perplexity(), p.probs]
        found += [
            kl_divergence(p, q),
            kl_divergence(p, plain),
            wide.entropy(),
            Independent(p, 1).log_prob(values),
        ]
        gradients = torch.autograd.grad(sum(each.cos().sum() for each in found), (x, y), retain_graph=True)
        results.append((found, gradients, p.mode, p.enumerate_support(), wide.batch_shape, p.param_shape))
    torch.testing.assert_close(*results)


def test_samples_are_visible_and_differ():
    samples = kt.MaskedCategorical(X, kt.BitMask.from_bool(WHERE)).sample((50,))
    assert samples.shape == (50, 3, 4) and (samples != samples[0]).any()
    assert WHERE.expand(50, -1, -1, -1).gather(-1, samples[..., None]).all()
    assert torch.equal(kt.MaskedCategorical(X, WHERE).sample(seed=3), kt.masked_sample(X, WHERE, seed=3))


def test_an_empty_row_gives_no_nan():
    x = X[0, :1].clone().requires_grad_()
    empty = kt.MaskedCategorical(x, torch.zeros(9, dtype=torch.bool))
    assert empty.sample().item() == empty.mode.item() == kt.MaskedCategorical(x[:, :0]).mode.item() == -1
    loss = empty.log_prob(empty.sample()) + empty.entropy() + kl_divergence(empty, empty)
    assert loss.item() == 0 and not torch.autograd.grad(loss, x)[0].any()


def test_the_divergence_is_infinite_only_for_what_is_hidden():
    sharp = kt.MaskedCategorical(torch.tensor([0.0, -200.0]))
    even = Categorical(logits=torch.zeros(2))
    assert kl_divergence(even, sharp).item() == pytest.approx(100 - 0.6931, abs=1e-3)
    assert kl_divergence(even, kt.MaskedCategorical(torch.zeros(2), torch.tensor([True, False]))) == torch.inf
    assert (
        kl_divergence(kt.MaskedCategorical(torch.zeros(2)), Categorical(probs=torch.tensor([1.0, 0.0])))
        == torch.inf
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("validate_args", [None, False])
@pytest.mark.parametrize("rows", [(3, 4), (1, 4)], ids=["dense", "expanded"])
def test_it_is_a_snapshot_and_so_are_its_copies(mode, validate_args, rows):
    x, where = X[: rows[0]].clone(), WHERE.clone()
    expected = kt.masked_entropy(x.expand_as(X), WHERE)
    with mode():
        distribution = kt.MaskedCategorical(x.expand_as(X), where, validate_args=validate_args)
    assert distribution._param.untyped_storage().nbytes() == x.nbytes
    wide = distribution.expand((2, 3, 4))
    where.numpy()[...], x.numpy()[...] = True, 0
    for each in (distribution, wide, copy.deepcopy(distribution), pickle.loads(pickle.dumps(wide))):
        assert (each.entropy() == expected).all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_old_policy_has_no_gradient_and_outlasts_a_step(mode):
    w, action = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64)), torch.tensor(0)
    with mode():
        old = kt.MaskedCategorical(w)
    (kt.MaskedCategorical(w).log_prob(action) - old.log_prob(action)).exp().backward()
    assert w.grad.tolist() == pytest.approx([2 / 3, -1 / 3, -1 / 3])
    torch.optim.Adam([w], fused=True).step()
    assert old.probs.tolist() == pytest.approx([1 / 3] * 3) and not old.logits.requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_look_at_the_logits_costs_them_no_gradient(mode):
    x = X.clone().requires_grad_()
    ours, theirs = kt.MaskedCategorical(x), Categorical(logits=x)
    with mode():
        assert torch.equal(ours.logits.argmax(-1), ours.mode)
    gradients = [torch.autograd.grad((p.logits.sin() + p.probs**2).sum(), x) for p in (ours, theirs)]
    torch.testing.assert_close(*gradients)


def test_expanded_logits_get_a_gradient_for_each_element():
    x = X[:1].clone().requires_grad_().expand_as(X)
    pair = kt.MaskedCategorical(x), Categorical(logits=x)
    torch.testing.assert_close(*(torch.autograd.grad(p.entropy().sum(), x) for p in pair))


def entropy_of(x, where, **options):
    return kt.MaskedCategorical(x, where, **options).entropy()


ROUTES = {
    "eager": lambda: entropy_of,
    "packed": lambda: lambda x, where: entropy_of(x, kt.BitMask.from_bool(where)),
    "vmap": lambda: torch.vmap(entropy_of),
    "grad": lambda: torch.func.grad(lambda x, where: entropy_of(x, where).sum()),
    "compile": lambda: torch.compile(entropy_of, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_visible_nan_or_infinity_is_refused(route):
    run = ROUTES[route]()
    for bad in (torch.nan, torch.inf):
        x = X.masked_fill(~WHERE, bad)
        assert torch.equal(run(x, WHERE), run(X, WHERE))
        x[1, 1, 2] = bad
        with pytest.raises(ValueError, match=r"logits has a visible NaN or \+inf in 1 of 12 rows"):
            run(x, WHERE)
        assert entropy_of(x, WHERE, validate_args=False).isnan().sum() == 1


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.float16])
@pytest.mark.parametrize("validate_args", [None, False, True])
def test_its_own_minus_one_scores_nothing(dtype, validate_args):
    legal = torch.tensor([[False] * 9, [True] * 9])
    policy = kt.MaskedCategorical(X[0, :2], legal, validate_args=validate_args)
    action = policy.sample()
    assert policy.log_prob(action.to(dtype)).tolist() == [0, policy.log_prob(action)[1].item()]
    assert policy.deterministic_sample.tolist() == [-1, X[0, 1].argmax().item()]


def test_a_value_that_is_no_choice_is_refused():
    for value in (0.5, -0.5, torch.nan, torch.inf, -torch.inf, 1e30):
        with pytest.raises(ValueError, match="support"):
            kt.MaskedCategorical(X).log_prob(torch.tensor(value))
    with pytest.raises(ValueError, match="must be below 9"):
        kt.MaskedCategorical(X).log_prob(torch.tensor(9.0))
    with pytest.raises(ValueError, match="support"):
        kt.MaskedCategorical(X, validate_args=True).log_prob(torch.tensor(-1))


@pytest.mark.parametrize("dtype", ["bool", "int8", ">i4"])
def test_it_takes_a_numpy_mask(dtype):
    where = WHERE.flip(0).numpy().astype(dtype)[::-1]
    where.flags.writeable = False
    assert torch.equal(entropy_of(X, where), entropy_of(X, WHERE))
    with pytest.raises(TypeError, match="MaskedArray"):
        entropy_of(X, np.ma.masked_array(where))


def test_the_advice_for_a_float_mask_works():
    with pytest.raises(TypeError, match=r"`mask != 0`.*, or add an additive one to logits$"):
        entropy_of(X, WHERE.float())
    for logits, where in [(X, WHERE.float() != 0), (X + WHERE.float().log(), None)]:
        assert torch.equal(entropy_of(logits, where), entropy_of(X, WHERE))


def test_backward_keeps_the_inputs_and_a_few_numbers_a_row():
    x, index = X.clone().requires_grad_(), WHERE.byte().argmax(-1)
    _, saved = saved_by(lambda: kt.masked_log_prob(x, index, WHERE, return_entropy=True))
    inputs = {each.data_ptr() for each in (x, index, WHERE)}
    assert sum(each.numel() for each in saved if each.data_ptr() not in inputs) == 4 * index.numel()


def test_a_drawn_seed_follows_the_default_generator():
    torch.manual_seed(1)
    samples = [kt.masked_sample(X.clone().requires_grad_(), WHERE) for _ in range(3)]
    torch.manual_seed(1)
    for sample in samples:
        assert torch.equal(sample, kt.masked_sample(X, WHERE, seed=kt.draw_seed()))
    assert not torch.equal(*samples[1:])


def test_vmap():
    def sample(x, seed=None):
        return kt.masked_sample(x, WHERE[0], seed=seed)

    seeds = torch.arange(3)
    assert torch.equal(torch.vmap(lambda x: sample(x, 4))(X), torch.stack([sample(x, 4) for x in X]))
    assert torch.equal(torch.vmap(sample)(X, seeds), torch.stack(list(map(sample, X, seeds))))
    for randomness, distinct in (("same", 1), ("different", 3)):
        assert len(torch.vmap(sample, randomness=randomness)(0 * X).unique(dim=0)) == distinct
    assert not torch.func.grad(lambda x: (sample(x, 4) + 0 * x.sum(-1)).sum())(X[0]).any()


def policy_step(x, words, seed):
    policy = kt.MaskedCategorical(x, kt.BitMask.from_words(words, 9))
    action = policy.sample(seed=seed)
    return action, policy.log_prob(action.float()) + policy.entropy() + policy.probs[..., 2]


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.stress, pytest.mark.needs_compiler])]
)
def test_a_policy_compiles_to_one_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(policy_step, backend=backend, fullgraph=True)
    x, words = X.clone().requires_grad_(), torch.arange(100, 112, dtype=torch.int32).view(3, 4, 1)
    results = [function(x, words, torch.tensor(3)) for function in (compiled, policy_step)]
    torch.testing.assert_close(*((*each, *torch.autograd.grad(each[1].sum(), x)) for each in results))


class Sampler(torch.nn.Module):
    def forward(self, x, where):
        return kt.masked_sample(x, where)


def test_exported_programs_sample_afresh():
    onnxruntime = pytest.importorskip("onnxruntime")
    x = torch.zeros(3, 4, 9)
    program = torch.export.export(Sampler(), (x, WHERE)).module()
    model = torch.onnx.export(Sampler().eval(), (x, WHERE), verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(model)
    for draw in (
        lambda: program(x, WHERE),
        lambda: torch.tensor(session.run(None, {"x": x.numpy(), "where": WHERE.numpy()})[0]),
    ):
        first, second = draw(), draw()
        assert WHERE.gather(-1, first[..., None]).all() and not torch.equal(first, second)


def test_a_compiled_program_checks_its_index():
    torch.compiler.reset()
    with pytest.raises(ValueError, match="index holds 9"):
        torch.compile(kt.masked_log_prob, backend="aot_eager", fullgraph=True)(X, torch.full((3, 4), 9))
