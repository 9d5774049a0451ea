"""What version 0.1.0 drew and pickled still holds. The stored files must never be made anew."""

import hashlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import keepbit
from tests import reference

FOLDER = Path(__file__).parent


@pytest.mark.parametrize("stored", json.loads((FOLDER / "mask_stream.json").read_text()))
def test_the_mask_stream(stored):
    shard = keepbit.Shard(stored["whole"], stored["start"])
    keep = keepbit.keep_mask(
        stored["shape"], stored["p"], seed=stored["seed"], shared_axes=stored["shared_axes"], shard=shard
    )
    assert hashlib.sha256(keep.bits).hexdigest() == stored["sha256"]


def test_a_pickled_bitmask_and_shard():
    keep, shard = pickle.loads((FOLDER / "bitmask_and_shard.pickle").read_bytes())
    assert shard == keepbit.Shard((2**40, 9), (2**39, 1))
    x = np.ones((3, 7), np.float32)
    assert np.array_equal(keepbit.apply_mask(x, keep, 0.5), reference.dropout(x, 0.5, seed=1, shard=shard))


def test_a_pickled_bitmask_with_too_few_bytes_is_refused():
    stored = (FOLDER / "bitmask_and_shard.pickle").read_bytes()
    three_by_seven, three_by_ninety = b"K\x03K\x07\x86", b"K\x03K\x5a\x86"
    assert stored.count(three_by_seven) == 1
    with pytest.raises(ValueError, match=r"bits has shape \(3,\).*needs \(34,\)"):
        pickle.loads(stored.replace(three_by_seven, three_by_ninety))
