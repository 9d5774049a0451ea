"""`MaskedCategorical`, and sampling under PyTorch's machinery."""

import copy
import pickle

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


def test_the_mask_may_be_reused_but_not_the_logits_and_copies_work():
    x, where = X.clone().mul_(1), WHERE.clone()
    distribution = kt.MaskedCategorical(x, where)
    where.numpy()[...] = True
    copies = copy.deepcopy(distribution), pickle.loads(pickle.dumps(distribution))
    x.zero_()
    with pytest.raises(RuntimeError, match="written in place"):
        distribution.entropy()
    for each in copies:
        assert torch.equal(each.entropy(), kt.masked_entropy(X, WHERE))
    with pytest.raises(ValueError, match="support"):
        copies[0].log_prob(torch.tensor(0.5))
    with pytest.raises(ValueError, match="support"):
        kt.MaskedCategorical(X, validate_args=True).log_prob(torch.tensor(-1))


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
    return action, policy.log_prob(action) + policy.entropy()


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
