"""What an error's message says to do works."""

import re

import numpy as np
import pytest
import torch

import keepbit
import keepbit.torch as kt
from keepbit import BitMask, Shard
from tests import cases
from tests.cases import assert_same_bits

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 4, 3, 70), np.float32)
SHOWN = RNG.random(X.shape) < 0.6


def refusal(call, *arguments, **options):
    with pytest.raises((TypeError, ValueError)) as raised:
        call(*arguments, **options)
    return str(raised.value)


def advised_masks(message, where):
    """Runs each expression that the message says to pass."""
    expressions = re.findall(r"pass (BitMask\.\w+\([^;]*?\)(?=$|;|, or)|where\[.*?\])", message)
    return [eval(each, {"where": where, "BitMask": BitMask}) for each in expressions]


@pytest.mark.parametrize("name", ["masked_softmax", "masked_entropy"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "meant",
    [SHOWN[:, :1, :1], SHOWN[:, :1], SHOWN[:1, :1], SHOWN[..., :1]],
    ids=["padding", "each query", "last axes", "whole rows"],
)
def test_a_mask_that_lacks_axes(front, name, packed, meant):
    where = front.own(meant.squeeze())
    where = BitMask.from_bool(where) if packed else where
    call = getattr(front.module, name)
    (advised,) = advised_masks(refusal(call, front.own(X), where), where)
    assert_same_bits(
        front.array(call(front.own(X), advised)), front.array(front.call(name, x=X, where=meant))
    )


@pytest.mark.parametrize("shape", [(1, 70), (1, 1, 70), (1, 1)])
@pytest.mark.parametrize("packed", [False, True])
def test_a_mask_of_one_row_needs_no_more_axes(front, shape, packed):
    flat = SHOWN[0, 0, 0, : shape[-1]]
    where = BitMask.from_bool(flat.reshape(shape)) if packed else flat.reshape(shape)
    keys = X[:, :2].swapaxes(-1, -2)
    for name, arguments in [
        ("masked_softmax", {"x": X}),
        ("masked_entropy", {"x": X}),
        ("attention", {"q": X[..., :3], "k": keys, "v": keys}),
    ]:
        assert_same_bits(*(front.array(front.call(name, **arguments, where=each)) for each in (where, flat)))


@pytest.mark.parametrize("rows", [(2, 4), (1, 4), (4,)])
def test_a_mask_of_tokens_beside_labels(front, rows):
    x, labels = np.resize(X, (*rows, 70)), np.ones(rows, int)
    is_token = np.resize([1, 0, 1], rows).astype("int32")
    assert "labels of -100" in refusal(front.call, "masked_log_prob", x=x, index=labels, where=is_token)
    masked, plain = (
        front.array(front.call("masked_log_prob", x=x, index=index))
        for index in (np.where(is_token, labels, -100), labels)
    )
    assert np.array_equal(masked, plain * is_token)


@pytest.mark.parametrize("name", ["masked_softmax", "masked_entropy"])
def test_a_grammars_raw_words(front, name):
    words, x = front.own(np.int32([[0b101, 0, 0], [0, 0, 1]])), front.own(X[:, 0, 0])
    call = getattr(front.module, name)
    (advised,) = advised_masks(refusal(call, x, words), words)
    assert np.argwhere(advised).tolist() == [[0, 0], [0, 2], [1, 64]]
    assert_same_bits(front.array(call(x, advised)), front.array(call(x, advised.to_bool())))


def test_a_float_mask(front):
    ones, additive = SHOWN.astype("f"), np.where(SHOWN, 0, -np.inf).astype("f")
    assert re.search("`mask != 0`.*bias=", refusal(front.call, "masked_softmax", x=X, where=ones))
    for arguments in ({"where": ones != 0}, {"bias": additive}):
        cases.check_softmax(front.softmax(x=X, **arguments)[0], {"x": X, "where": SHOWN})
    assert re.search(
        "`mask != 0`.*additive one to x$", refusal(front.call, "masked_entropy", x=X, where=ones)
    )
    assert_same_bits(front.masked_entropy(x=X + additive)[0], front.masked_entropy(x=X, where=ones != 0)[0])
    assert "`keep != 0`" in refusal(front.call, "apply_mask", x=X, keep=ones, p=0.5)
    assert_same_bits(front.apply_mask(x=X, keep=ones != 0, p=0.5)[0], np.where(SHOWN, 2 * X, 0))


def test_a_masked_array():
    x = np.ma.masked_array(X, ~SHOWN)
    assert re.search(r"x.filled\(\).*where=~x.mask", refusal(keepbit.masked_softmax, x))
    cases.check_softmax(keepbit.masked_softmax(x.filled(), where=~x.mask), {"x": X, "where": SHOWN})


def test_a_diagonal_that_is_not_plain(front):
    diagonals = re.findall(r"causal='(\w+)'", refusal(front.call, "masked_softmax", x=X, causal=True))
    seen = [(front.softmax(x=X, causal=each)[0][0, 0] > 0).sum(-1).tolist() for each in diagonals]
    assert seen == [[1, 2, 3], [68, 69, 70]]


def test_a_shard_without_a_seed(front):
    box = {"x": X[1:], "p": 0.5, "shard": Shard(X.shape, (1, 0, 0, 0))}
    assert "pass the same seed" in refusal(front.call, "dropout", **box)
    assert_same_bits(front.dropout(**box, seed=3)[0], front.dropout(x=X, p=0.5, seed=3)[0][1:])


def test_accumulating_into_nothing():
    assert "as out=" in refusal(keepbit.apply_mask, X, SHOWN, 0.5, accumulate=True)
    assert_same_bits(keepbit.apply_mask(X, SHOWN, 0.5, accumulate=True, out=X.copy()), X + 2 * X * SHOWN)


def test_bools_as_bits():
    assert "BitMask.from_bool" in refusal(BitMask, SHOWN, SHOWN.shape)
    assert "`array != 0`" in refusal(BitMask.from_bool, SHOWN * 1.0)
    assert np.array_equal(BitMask.from_bool(SHOWN * 1.0 != 0), SHOWN)


@pytest.mark.parametrize("pack", [lambda mask: mask, BitMask.from_bool], ids=["bools", "bits"])
def test_a_mask_on_another_device(pack):
    x, where = torch.empty(X.shape, device="meta"), pack(torch.tensor(SHOWN))
    advised = eval(refusal(kt.masked_softmax, x, where).split("move it there with ")[1])
    assert kt.masked_softmax(x, advised).shape == x.shape


def test_a_generator_as_the_seed():
    x, generator = torch.tensor(X), torch.Generator()
    assert "seed=keepbit.torch.draw_seed(generator)" in refusal(kt.dropout, x, seed=generator)
    assert torch.equal(*(kt.dropout(x, seed=kt.draw_seed(generator.manual_seed(1))) for _ in range(2)))


@pytest.mark.parametrize("softmax", [kt.masked_softmax, kt.masked_log_softmax])
def test_both_axis_and_dim(softmax):
    x = torch.tensor(X)
    assert torch.equal(softmax(x, dim=0), softmax(x, axis=0))
    for axis in (-1, 1):
        assert "give only one" in refusal(softmax, x, axis=axis, dim=0)
