"""Log-probability, entropy and sampling under a mask."""

import numpy as np
import pytest
import torch

import keepbit
from keepbit import BitMask
from keepbit._numpy.launch import launch
from keepbit._operators import choice as kernels
from tests import cases
from tests.cases import choice
from tests.cases.choice import choice_case, without_index
from tests.reference.choice import distribution, uniform
from tests.reference.stream import uniform_at


def check_everything(front, arguments):
    (log_prob, entropy), backward = front.masked_log_prob(**arguments)
    choice.check_log_prob(log_prob, arguments)
    choice.check_entropy(entropy, arguments)
    dlog_prob = cases.output_gradient(log_prob, ignored=(log_prob == -np.inf) | (arguments["index"] < 0))
    dentropy = np.asarray(np.cos(np.arange(entropy.size)).reshape(entropy.shape), entropy.dtype)
    choice.check_gradient(*backward((dlog_prob, dentropy)), dlog_prob, dentropy, arguments)
    sample = front.array(front.call("masked_sample", **without_index(arguments), seed=5))
    assert sample.dtype == np.int64
    choice.check_sample(sample, uniform(sample.shape, 5), arguments)


@pytest.mark.parametrize("case", choice.CHOICE, ids=str)
def test_values_gradients_and_samples(front, case):
    check_everything(front, case.arguments())


@pytest.mark.parametrize("case", cases.quick(choice.CHOICE), ids=str)
def test_entropy_alone(front, case):
    check_entropy_alone(front, without_index(case.arguments()))


def check_entropy_alone(front, arguments):
    entropy, backward = front.masked_entropy(**arguments)
    choice.check_entropy(entropy, arguments)
    dy = cases.output_gradient(entropy)
    choice.check_gradient(*backward(dy), 0 * dy, dy, arguments)


def test_an_ignored_row_may_hold_nan(front):
    arguments = {"x": np.float32([[np.nan, 1], [0, 0]]), "index": np.array([-100, 1])}
    (log_prob, _), backward = front.masked_log_prob(**arguments)
    assert log_prob[0] == 0
    np.testing.assert_allclose(
        *backward((np.ones(2, "f"), np.zeros(2, "f"))), [[0, 0], [-0.5, 0.5]], atol=1e-7
    )


def test_a_lone_element_is_certain(front, rng):
    x, index = 30 * rng.standard_normal((50, 40), np.float32), rng.integers(40, size=50)
    (log_prob, entropy), backward = front.masked_log_prob(
        x=x, index=index, where=np.arange(40) == index[:, None]
    )
    assert not log_prob.any() and not entropy.any() and not backward((log_prob + 1, entropy + 1))[0].any()


@pytest.mark.parametrize("seed", [0, 2**64 - 1])
def test_each_rows_number_is_the_streams(seed):
    u = launch(kernels.UNIFORM, kernels.UniformOptions((4200,)), seed=seed)["u"].astype(float).sum(-1)
    assert np.abs(u - uniform((4200,), seed)).max() <= 2.0**-48 + 2.0**-50
    assert u[4199] == (uniform_at(4199, seed) >> 16) / 2**48


def test_samples_match_the_probabilities(front, rng):
    x, where, draws = rng.standard_normal(90, np.float32), rng.random(90) < 0.5, 200_000
    arguments = {"x": np.broadcast_to(x, (draws, 90)), "where": where, "temperature": 1.5, "seed": 1}
    counts = np.bincount(front.array(front.call("masked_sample", **arguments)), minlength=90)
    expected = draws * distribution(x, where, 1.5)[0][where]
    assert not counts[~where].any()
    degrees = where.sum() - 1
    assert ((counts[where] - expected) ** 2 / expected).sum() < degrees + 4 * np.sqrt(2 * degrees)


@pytest.mark.parametrize("length", [3, 18, 64, 1000, 2**18 + 70, 2**19 + 9])
def test_the_lowest_and_the_highest_number_find_the_first_and_last_visible(rng, length):
    x = rng.standard_normal((min(200, 2**21 // length), length), np.float32)
    where = (rng.random(x.shape) < 0.5) & (np.arange(length) < 0.9 * length)
    where[:, [0, 1, -1]] = False, True, False
    for parts, expected in [
        (0, where.argmax(-1)),
        ([1 - 2**-24, 2**-24 - 2**-48], length - 1 - where[:, ::-1].argmax(-1)),
    ]:
        u = np.zeros((len(x), 2), np.float32) + np.float32(parts)
        sample = launch(kernels.SAMPLE, kernels.ChoiceOptions(1.0), x=x, where=where, u=u)["index"]
        assert where[np.arange(len(x)), sample].all()
        # In a long row the last few weights lie within the sum's rounding.
        assert np.abs(sample - expected).max() <= (0 if length < 2**18 else 8)


def test_the_bits_are_the_same_at_any_thread_count(front, set_threads):
    arguments, results = choice_case((900, 300)).arguments(), []
    for count in (1, 2, 7):
        set_threads(count)
        both, backward = front.masked_log_prob(**arguments)
        sample = front.array(front.call("masked_sample", **without_index(arguments), seed=1))
        results.append([each.tobytes() for each in (*both, *backward((both[1], both[1])), sample)])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("length", [0, 5, 40, 64, 70, 128])
@pytest.mark.parametrize("rows", [(), (3,), (2, 0), (2, 3)])
@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_from_words(front, rng, dtype, rows, length):
    words = rng.integers(2**32, size=(*rows, 4)).astype(dtype)[..., ::2]
    bits = [
        [int(word) >> place & 1 for word in row for place in range(32)] + [0] * 64
        for row in words.reshape(-1, 2)
    ]
    expected = np.array(bits, bool).reshape(*rows, 128)[..., :length]
    mask = BitMask.from_words(front.own(words), length)
    assert mask.shape == expected.shape
    cases.assert_same_bits(front.array(mask.bits), BitMask.from_bool(expected).bits)


@pytest.mark.parametrize(
    ("words", "length", "error", "text"),
    [
        (np.ones(2, np.int64), 9, TypeError, "words has type int64; it must be int32 or uint32"),
        (np.ones(2, np.float32), 9, TypeError, "float32"),
        ([1, 2], 9, TypeError, "words is a list"),
        (np.ones((), np.int32), 9, ValueError, "no axes"),
        (np.ones(2, np.int32), -1, ValueError, "length is -1"),
        (np.ones(2, np.int32), 9.0, TypeError, "length"),
    ],
)
def test_bad_words_are_refused(front, words, length, error, text):
    with pytest.raises(error, match=text):
        BitMask.from_words(front.own(words), length)


X, INDEX = np.ones((2, 4), np.float32), np.array([3, -100])


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"index": INDEX + 1}, ValueError, "index holds 4; each must be below 4"),
        ({"index": INDEX.astype("uint64")}, ValueError, "must be below 4"),
        ({"index": INDEX * 1.0}, TypeError, "index has type float64"),
        ({"index": INDEX > 0}, TypeError, "index has type bool"),
        ({"index": None}, TypeError, "index"),
        ({"index": INDEX[:, None]}, ValueError, r"must be \(2,\)"),
        ({"return_entropy": "yes"}, TypeError, "return_entropy"),
        ({"x": INDEX}, TypeError, "x has type int64"),
        ({"x": X[0, 0, ...]}, ValueError, "no axes"),
        ({"where": X}, TypeError, "where has type float32"),
        ({"where": X.T > 0}, ValueError, "does not broadcast"),
        ({"temperature": 0}, ValueError, "temperature"),
    ],
)
def test_bad_arguments_are_refused_before_a_seed_is_drawn(front, change, error, text):
    for _ in range(2):  # a call that has been seen before takes a shorter route
        front.call("masked_log_prob", x=X, index=INDEX)
    with pytest.raises(error, match=text):
        front.call("masked_log_prob", **{"x": X, "index": INDEX} | change)
    if not change.keys() & {"index", "return_entropy"}:
        state = torch.get_rng_state()
        with pytest.raises(error, match=text):
            front.call("masked_sample", **{"x": X} | change)
        assert torch.equal(state, torch.get_rng_state())


def test_words_may_be_byte_swapped():
    assert BitMask.from_words(np.array([0x0201], ">i4"), 16).bits.tolist() == [1, 2]


def test_a_gradient_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"dentropy has shape \(2, 4\)"):
        keepbit.masked_entropy_backward(X, X)
