"""The mask stream: its bits, and how random they are."""

import math

import numpy as np
import pytest

import keepbit
from keepbit import Shard
from tests import cases, reference

COUNT = 2**21
SIGMAS = 5  # the seeds are fixed; a fair stream passes all these checks together 99.8 times in 100


def draw(p, seed, count=COUNT, first=0):
    return keepbit.keep_mask(count, p, seed=seed, shard=Shard(first + count, first)).to_bool()


def assert_rate(events, chance):
    """Each column of `events` happens at this chance."""
    deviation = math.sqrt(chance * (1 - chance) / len(events))
    assert np.abs(events.mean(0) - chance).max() < SIGMAS * deviation


def assert_independent(first, second, p):
    assert_rate(first & second, (1 - p) ** 2)
    assert_rate(~first & ~second, p**2)


@pytest.mark.parametrize(("seed", "p", "first", "answer"), cases.KNOWN_MASKS)
def test_known_answers(front, seed, p, first, answer):
    options = {"p": p, "seed": seed, "shard": Shard((first + 64,), (first,)) if first else None}
    alone = front.call("keep_mask", shape=(64,), **options)
    _, with_dropout, _ = front.dropout(x=np.ones(64, np.float32), **options)
    for keep in (alone, with_dropout):
        assert front.array(keep.bits).tobytes().hex(" ") == answer


@pytest.mark.parametrize("case", cases.KEEP_MASK, ids=str)
def test_keep_mask(front, case):
    arguments = case.arguments()
    keep = front.call("keep_mask", **arguments)
    cases.check_bits(front.array(keep.bits), arguments)
    cases.assert_same_bits(front.array(keep.to_bool()), cases.expected_keep(arguments))


def test_a_long_mask_is_the_reference_and_extends_a_short_one():
    keep = draw(0.1, 7, 1_200_003)
    cases.assert_same_bits(keep, reference.keep_mask(keep.shape, 0.1, seed=7))
    cases.assert_same_bits(keepbit.keep_mask((40961,), 0.1, seed=7).to_bool(), keep[:40961])


def test_p_is_exact_to_its_last_bit():
    # The two floats on either side of an element's own number leave it undecided for over 50 planes.
    for index in range(0, 400, 7):
        number = reference.uniform_at(index, seed=3)
        nearest = number / 2**64
        below = nearest if int(nearest * 2**64) <= number else math.nextafter(nearest, 0)
        above = max(math.nextafter(below, 1), (number + 1) / 2**64)
        assert draw(below, 3, 400)[index]
        assert not draw(above, 3, 400)[index]


def test_a_larger_p_drops_a_superset():
    assert not (draw(0.3, 1) & ~draw(0.29, 1)).any()


@pytest.mark.parametrize("p", [0.001, 0.1, 0.25, 1 / 3, 0.5, 0.9, 0.999])
def test_keep_rate_overall_and_in_each_lane(p):
    keep = draw(p, seed=11)
    assert_rate(keep, 1 - p)
    assert_rate(keep.reshape(-1, 32), 1 - p)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_neighbours_are_independent(p):
    keep = draw(p, seed=12)
    for distance in (1, 2, 31, 32, 33, 256, 1024):
        pairs = keep[: COUNT - COUNT % (2 * distance)].reshape(-1, 2, distance)
        assert_independent(pairs[:, 0].ravel(), pairs[:, 1].ravel(), p)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_lanes_are_independent(p):
    words = draw(p, seed=13).reshape(-1, 32)
    first, second = np.triu_indices(32, 1)
    assert_independent(words[:, first], words[:, second], p)


@pytest.mark.parametrize("seeds", [(0, 1), (1, 2), (5, 5 + 2**32), (5, 5 + 2**63), (2**64 - 1, 0)])
def test_seeds_are_independent(seeds):
    assert_independent(*(draw(0.1, seed) for seed in seeds), 0.1)


def test_one_element_is_independent_along_consecutive_seeds():
    keep = np.stack([draw(0.5, seed, 64) for seed in range(2000)])
    assert_rate(keep, 0.5)
    assert_independent(keep[::2], keep[1::2], 0.5)


@pytest.mark.parametrize("first", [2**31, 2**32, 2**36, 2**37, 2**62])
def test_the_stream_does_not_repeat_where_a_counter_could_wrap(first):
    assert_independent(draw(0.5, 14), draw(0.5, 14, first=first), 0.5)
