"""A case that is left out by mistake would fail nowhere."""

import itertools
from types import SimpleNamespace

import pytest

from tests.choosing import beyond_a_sample, beyond_each_value_once


class Case:
    def __init__(self, **params):
        self.callspec = SimpleNamespace(params=params)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 6, 1), (2, 14, 3), (3, 3, 3)])
def test_every_value_keeps_a_case(sizes):
    cases = [Case(a=a, b=b, c=c) for a, b, c in itertools.product(*map(range, sizes))]
    kept = [case.callspec.params for case in set(cases) - set(beyond_each_value_once(cases))]
    assert len(kept) == max(sizes)
    assert tuple(len({params[name] for params in kept}) for name in "abc") == sizes


def test_a_sample_follows_its_seed_and_is_never_empty():
    cases = list(range(100))
    first, again, other = (set(cases) - set(beyond_a_sample(cases, 0.25, seed)) for seed in ("1", "1", "2"))
    assert len(first) == 25 and first == again != other
    assert beyond_a_sample(cases, 1, "1") == beyond_a_sample([0], 0.01, "1") == []
