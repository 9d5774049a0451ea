"""The two value types that every front end shares."""

import copy
import pickle

import numpy as np
import pytest

import keepbit
import keepbit.torch
from keepbit import BitMask, Shard
from tests import cases
from tests.cases import assert_same_bits


def test_every_front_end_has_the_same_two_types(front):
    assert (front.module.BitMask, front.module.Shard) == (BitMask, Shard)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (8,), (9,), (3, 5, 7)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "broadcast"])
def test_packing_is_row_major_and_lowest_bit_first(front, rng, shape, layout):
    keep = cases.Array(shape, "bool", layout, "most").make(rng)
    own = front.own(keep)
    mask = BitMask.from_bool(own)
    assert (mask.shape, mask.nbytes) == (shape, (keep.size + 7) // 8)
    assert type(mask.bits) is type(mask.to_bool()) is type(own)
    assert_same_bits(front.array(mask.bits), np.packbits(keep, bitorder="little"))
    assert_same_bits(front.array(BitMask(mask.bits, shape).to_bool()), keep)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_and_pickles_work_as_the_originals_do(front, clone):
    x, shard = np.ones((3, 7), np.float32), Shard((2**40, 9), (2**39, 1))
    assert clone(shard) == shard and hash(clone(shard)) == hash(shard)
    y, keep, _ = front.dropout(x=x, p=0.5, seed=1, shard=clone(shard))
    assert_same_bits(front.apply_mask(x=x, keep=clone(keep), p=0.5)[0], y)


def test_pickles_name_only_public_paths():
    for value in (keepbit.keep_mask((3,), 0.5, seed=1), Shard((3,), (0,))):
        assert b"keepbit._" not in pickle.dumps(value)


def test_strided_bits_and_set_spare_bits_are_read_rightly(front):
    bits = front.own(np.uint8([0b00000101, 0, 0b11111110, 0]))[::2]
    y, _ = front.apply_mask(x=np.ones(10, np.float32), keep=BitMask(bits, (10,)), p=0.5)
    assert y.tolist() == [2, 0, 2, 0, 0, 0, 0, 0, 0, 2]


def test_shard_holds_tuples_of_ints():
    shard = Shard([np.int64(4), 5], np.array([1, 2]))
    assert (shard.shape, shard.start) == ((4, 5), (1, 2))
    assert {type(number) for number in shard.shape + shard.start} == {int}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: BitMask(np.zeros(2, np.int8), (9,)), TypeError, "bits.*int8.*uint8"),
        (lambda: BitMask(b"ab", (9,)), TypeError, "bits.*bytes"),
        (lambda: BitMask(np.zeros(1, np.uint8), (9,)), ValueError, r"bits.*\(1,\).*\(2,\)"),
        (lambda: BitMask(np.zeros((1, 2), np.uint8), (9,)), ValueError, r"bits.*\(1, 2\)"),
        (lambda: BitMask(np.zeros(0, np.uint8), (-1,)), ValueError, "shape.*-1"),
        (lambda: BitMask.from_bool(np.ones(3)), TypeError, "float64.*bool"),
        (lambda: Shard((4, 4), (0,)), ValueError, r"start.*\(0,\).*\(4, 4\)"),
        (lambda: Shard((4.0,), (0,)), TypeError, "shape.*4.0"),
        (lambda: Shard((4,), (0.5,)), TypeError, "start.*0.5"),
        (lambda: Shard((2**32, 2**31), (0, 0)), ValueError, r"shape.*2\*\*63"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_tensor_of_bits_that_has_shrunk_is_refused():
    keep = keepbit.torch.keep_mask(64, 0.5, seed=0)
    keep.bits.resize_(1)
    with pytest.raises(ValueError, match="one byte for each 8"):
        keep.to_bool()
