"""`MaskedMultiCategorical`, beside one `Categorical` for each head."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Independent, kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode

import keepbit.torch as kt

SIZES = {
    "one head": (7,),
    "equal": (3, 3, 3, 3),
    "padded": (2, 5, 1, 4),
    "two groups": (2, 2, 2, 2, 2, 90),
    "shuffled groups": (2, 300, 1, 3, 2, 2, 20, 2, 1, 1, 2, 290, 2, 3, 1),
}
each_layout = pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
RAGGED = SIZES["shuffled groups"]


def inputs(sizes, rows=(2, 3), seed=0):
    """Logits, and a mask that leaves each head a choice."""
    generator = torch.Generator().manual_seed(seed)
    x, chance = torch.randn(2, *rows, sum(sizes), dtype=torch.float64, generator=generator)
    best = torch.cat([head == head.amax(-1, keepdim=True) for head in chance.split(sizes, -1)], -1)
    return x.clone(), best | (chance > 0)


def categoricals(x, sizes, where):
    return [Categorical(logits=head) for head in x.masked_fill(~where, -1e9).split(sizes, -1)]


def stacked(parts):
    return torch.stack(list(parts), -1)


@each_layout
@pytest.mark.parametrize("form", ["bool", "bits", "NumPy", "one row", "none"])
def test_it_is_a_categorical_for_each_head(sizes, form):
    (x, where), (y, _) = inputs(sizes), inputs(sizes, seed=1)
    where = {"one row": where[0, 0], "none": torch.tensor(True)}.get(form, where)
    given = {"bits": kt.BitMask.from_bool(where), "NumPy": where.numpy() * 2, "none": None}.get(form, where)
    leaves = x.requires_grad_(), y.requires_grad_()
    p, q = (
        kt.MaskedMultiCategorical(each.masked_fill(~where, torch.nan), sizes, given, temperature=2.0)
        for each in leaves
    )
    ps, qs = (categoricals(each / 2, sizes, where) for each in leaves)
    values = p.sample((4,), seed=0)
    log_prob = stacked(map(Categorical.log_prob, ps, values.unbind(-1))).sum(-1)
    entropy = stacked(head.entropy() for head in ps).sum(-1)
    assert log_prob.min() > -1e3
    pairs = [
        (p.log_prob(values), log_prob),
        (p.log_prob(values[0].float()), log_prob[0]),
        (p.log_prob(values[0].short()), log_prob[0]),
        (Independent(p, 1).log_prob(values), log_prob.sum(-1)),
        (p.entropy(), entropy),
        (p.expand((4, 2, 3)).entropy(), entropy.expand(4, 2, 3)),
        (p.probs, torch.cat([head.probs for head in ps], -1)),
        (p.logits.exp(), torch.cat([head.probs for head in ps], -1)),
        (kl_divergence(p, q), stacked(map(kl_divergence, ps, qs)).sum(-1)),
    ]
    results = [
        (side, torch.autograd.grad(sum(each.cos().sum() for each in side), leaves))
        for side in zip(*pairs, strict=True)
    ]
    torch.testing.assert_close(*results)
    assert torch.equal(p.mode, stacked(head.mode for head in ps))
    assert torch.equal(p.deterministic_sample, p.mode)
    assert (p.batch_shape, p.event_shape, p.param_shape) == ((2, 3), (len(sizes),), x.shape)


@pytest.mark.parametrize("seed", [5, 2**64 - 1, 2**63 - 1, np.int32(-7), torch.tensor(2**63 - 1)], ids=repr)
def test_a_seed_repeats_and_its_heads_are_independent(seed):
    sizes = (2, 500, *(2,) * 30, 30, 30, 500)
    policy = kt.MaskedMultiCategorical(torch.zeros(sum(sizes), dtype=torch.float64), sizes)
    samples = policy.sample((1000,), seed=seed)
    assert torch.equal(samples, policy.sample((1000,), seed=int(seed)))
    assert ((samples.double().mean(0) + 0.5) / torch.tensor(sizes) - 0.5).abs().max() < 0.07
    assert (samples.T.corrcoef() - torch.eye(len(sizes))).abs().max() < 0.15
    # Were the seed shared, the first head of each group would read the first number in a single draw.
    firsts = torch.stack([policy.sample(seed=int(seed) // 2 + step) for step in range(100)])
    assert (firsts.T.corrcoef() - torch.eye(len(sizes))).abs().max() < 0.5


def test_samples_follow_the_probabilities():
    x, where = inputs(RAGGED, rows=())
    torch.manual_seed(0)
    policy = kt.MaskedMultiCategorical(x, RAGGED, where)
    samples = policy.sample((4000,))
    shares = torch.cat([head.bincount(minlength=size) for head, size in zip(samples.T, RAGGED, strict=True)])
    assert not shares[~where].any() and (shares / 4000 - policy.probs).abs().max() < 0.03


@each_layout
@pytest.mark.parametrize("validate_args", [None, False, True])
def test_an_empty_head_samples_minus_one_and_adds_nothing(sizes, validate_args):
    x, where = inputs((4, *sizes))
    where[..., :4] = False
    policy = kt.MaskedMultiCategorical(x.requires_grad_(), (4, *sizes), where, validate_args=validate_args)
    rest = kt.MaskedMultiCategorical(x[..., 4:], sizes, where[..., 4:])
    action = policy.sample()
    assert (action[..., 0] == -1).all() and (policy.mode[..., 0] == -1).all()
    found = policy.log_prob(action.float()) + policy.entropy() + kl_divergence(policy, policy)
    expected = rest.log_prob(action[..., 1:]) + rest.entropy()
    torch.testing.assert_close(*((each, torch.autograd.grad(each.sum(), x)) for each in (found, expected)))


@each_layout
def test_no_rows_and_masks_of_whole_rows(sizes):
    x, _ = inputs(sizes)
    for validate_args in (None, True):
        none = kt.MaskedMultiCategorical(x[:0], sizes, validate_args=validate_args)
        assert none.log_prob(none.sample()).shape == none.entropy().shape == (0, 3)
    rows = torch.tensor([True, False])[:, None, None]
    entropy = kt.MaskedMultiCategorical(x, sizes, rows).entropy()
    assert torch.equal(entropy, kt.MaskedMultiCategorical(x, sizes).entropy() * rows[..., 0])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_is_a_snapshot_and_so_are_its_copies(mode):
    (x, where), sizes = inputs(RAGGED), list(RAGGED)
    expected = kt.MaskedMultiCategorical(x, sizes, where).entropy()
    with mode():
        policy = kt.MaskedMultiCategorical(x, sizes, where)
    wide = policy.expand((4, 2, 3))
    where.numpy()[...], x.numpy()[...], sizes[:] = True, 0, sizes[::-1]
    for each in (policy, wide, copy.deepcopy(policy), pickle.loads(pickle.dumps(wide))):
        assert (each.entropy() == expected).all()


@pytest.mark.parametrize(("mode", "sizes"), [(torch.no_grad, (1, 6, 3)), (torch.inference_mode, (3, 6, 1))])
def test_only_the_mode_in_which_it_was_made_decides_its_gradient(mode, sizes):
    """No other test has these sizes, so their layout is first made in that mode."""
    x = inputs(sizes)[0].requires_grad_()
    new = kt.MaskedMultiCategorical(x, sizes)
    with mode():
        old = kt.MaskedMultiCategorical(x, sizes)
        assert torch.equal(old.mode, new.mode) and torch.equal(old.probs, new.probs)
    assert not old.entropy().requires_grad
    for result in (new.probs**2, new.entropy()):
        assert torch.autograd.grad(result.sum(), x)[0].any()


class Tally(TorchDispatchMode):
    """Counts the operators that run, and keeps the size of the largest storage that one gives."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.append(func.name())
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


def tally_of(sizes):
    x, where = inputs(sizes)
    with Tally() as tally:
        policy = kt.MaskedMultiCategorical(x.requires_grad_(), sizes, where, validate_args=False)
        (policy.log_prob(policy.sample()) + policy.entropy()).sum().backward()
    return tally


@pytest.mark.parametrize(("sizes", "groups"), [((3,), 1), ((2, 5, 1, 4), 1), ((6, 4, 4, 4, 4, 7, 49), 2)])
def test_the_calls_do_not_grow_with_the_heads(sizes, groups):
    few, many = tally_of(sizes * 2), tally_of(sizes * 40)
    assert few.names == many.names
    calls = [many.names.count(f"keepbit::{name}") for name in ("masked_sample", "choice", "choice_backward")]
    assert calls == [groups, 2 * groups, 2 * groups]


@pytest.mark.parametrize("sizes", [(2,) * 100 + (50_000,), tuple(3000 // n for n in range(1, 400))])
def test_unequal_heads_are_not_padded_to_the_largest(sizes):
    assert tally_of(sizes).largest <= 4 * inputs(sizes)[0].nbytes


def test_expanded_logits_stay_so():
    x, where = inputs(RAGGED, rows=(1,))
    policy = kt.MaskedMultiCategorical(x, RAGGED, where).expand((10**6,))
    for rows, mask in policy._inputs((5, 10**6)):
        assert max(each.untyped_storage().nbytes() for each in (rows, mask)) <= 4 * x.nbytes


@pytest.mark.parametrize("sizes", [np.array([2, 5]), torch.tensor([2, 5]), [np.int8(2), 5], range(2, 6, 3)])
def test_sizes_may_be_any_sequence_of_integers(sizes):
    assert repr(kt.MaskedMultiCategorical(torch.zeros(7), sizes)).endswith("sizes: (2, 5))")


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ([2, 4], ValueError, r"sizes is \(2, 4\), which sums to 6; it must sum to 7"),
        ([7, 0], ValueError, r"sizes is \(7, 0\); .* 1 or more"),
        ([8, -1], ValueError, r"sizes is \(8, -1\); .* 1 or more"),
        ([], ValueError, r"sizes is \(\); there must be a head"),
        (7, TypeError, "sizes is 7; it must be a sequence"),
        ({2, 5}, TypeError, "sizes is .*; it must be a sequence"),
        ([2.0, 5.0], TypeError, "a size in sizes is 2.0"),
        ([True, 6], TypeError, "a size in sizes is True"),
        (np.array([[2, 5]]), TypeError, r"a size in sizes is \[2, 5\]"),
    ],
)
def test_bad_sizes_are_named(sizes, error, message):
    with pytest.raises(error, match=message):
        kt.MaskedMultiCategorical(torch.zeros(3, 7), sizes)


def test_a_value_that_is_no_choice_is_refused():
    x = torch.zeros(3, 7, dtype=torch.float64)
    policy = kt.MaskedMultiCategorical(x, (2, 5), torch.arange(7) != 1)
    assert policy.log_prob(torch.tensor([1, 0])).isneginf().all()
    for value, error, message in [
        (torch.tensor([2, 0]), ValueError, "holds 2 for head 0; it must be below 2"),
        (torch.tensor([0.0, 5.0]), ValueError, "holds 5 for head 1; it must be below 5"),
        (torch.tensor([2**64 - 1, 0], dtype=torch.uint64), ValueError, "must be below"),
        (torch.tensor([0.5, 0.0]), ValueError, "whole numbers"),
        (torch.tensor([0j, 0j]), TypeError, "value"),
        (torch.tensor(0), ValueError, "its last axis must be 2"),
        (torch.zeros(3), ValueError, "its last axis must be 2"),
        ([0, 0], TypeError, "value is a list"),
    ]:
        with pytest.raises(error, match=message):
            policy.log_prob(value)
    with pytest.raises(ValueError, match="must be below"):
        torch.vmap(policy.log_prob)(torch.tensor([[2, 0]]))
    with pytest.raises(ValueError, match="support"):
        kt.MaskedMultiCategorical(x, (2, 5), validate_args=True).log_prob(torch.tensor([0, -1]))
    with pytest.raises(ValueError, match=r"p has sizes \(2, 5\), but q has \(5, 2\)"):
        kl_divergence(policy, kt.MaskedMultiCategorical(x, (5, 2)))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_visible_nan_is_refused_or_spoils_its_own_head(bad):
    x, _ = inputs(RAGGED)
    x[1, 1, 1] = bad
    with pytest.raises(ValueError, match=r"logits has a visible NaN or \+inf in 1 of 6 rows"):
        kt.MaskedMultiCategorical(x, RAGGED)
    policy = kt.MaskedMultiCategorical(x, RAGGED, validate_args=False)
    assert (policy.sample() == -1).nonzero().tolist() == [[1, 1, 0]] and policy.entropy().isnan().sum() == 1


def test_autocast_gives_float32():
    x, where = inputs(RAGGED)
    with torch.autocast("cpu"):
        policy = kt.MaskedMultiCategorical(x.bfloat16(), RAGGED, where)
        found = policy.entropy(), policy.probs
    exact = kt.MaskedMultiCategorical(x.bfloat16().double(), RAGGED, where)
    torch.testing.assert_close(found, (exact.entropy().float(), exact.probs.float()))


def step(x, sizes, where, seed):
    policy = kt.MaskedMultiCategorical(x, sizes, where)
    action = policy.sample(seed=seed)
    return action, policy.mode, policy.log_prob(action.float()) + policy.entropy() + policy.probs[..., 2]


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [
        ("aot_eager", False),
        pytest.param("inductor", True, marks=[pytest.mark.stress, pytest.mark.needs_compiler]),
    ],
)
def test_a_policy_compiles_to_one_graph(backend, dynamic):
    sizes = (2, 1, 90, 2, 2, 2)
    torch.compiler.reset()
    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=dynamic)
    x, where = inputs(sizes, rows=(5,))
    results = [function(x.requires_grad_(), sizes, where, torch.tensor(3)) for function in (compiled, step)]
    torch.testing.assert_close(*((*each, *torch.autograd.grad(each[2].sum(), x)) for each in results))


def test_transforms_and_second_derivatives():
    sizes = (2, 1, 30, 2, 1, 1)
    x, where = inputs(sizes, rows=(2,))

    def ours(x, where):
        return kt.MaskedMultiCategorical(x, sizes, where).entropy()

    def theirs(x, where):
        return sum(head.entropy() for head in categoricals(x, sizes, where))

    torch.testing.assert_close(torch.vmap(ours)(x, where), theirs(x, where))
    torch.testing.assert_close(*(torch.func.hessian(each)(x[0], where[0]) for each in (ours, theirs)))
