"""The two value types that every front end shares."""

import copy
import pickle

import numpy as np
import pytest
import torch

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


KEEP = np.arange(15).reshape(3, 5) % 4 == 1
X = np.arange(1.0, 16.0).reshape(3, 5)


def _assign(keep):
    x = X.copy()
    x[keep] = 0
    return x


NUMPY_USES = [
    np.asarray,
    np.count_nonzero,
    np.sum,
    np.mean,
    np.all,
    np.argwhere,
    np.logical_not,
    np.size,
    _assign,
    lambda keep: np.array(keep, np.float32),
    lambda keep: np.where(keep, X, 0),
    lambda keep: X[keep],
    lambda keep: X * keep,
    lambda keep: keep * X,
    lambda keep: X.sum(where=keep),
    lambda keep: np.stack([keep, keep]),
    lambda keep: keep == 0,
    lambda keep: keep != 0,
    lambda keep: keep == KEEP[0],
    lambda keep: KEEP[0].__ne__(keep),
]


@pytest.mark.parametrize("use", NUMPY_USES)
def test_to_numpy_a_mask_is_its_bools(front, use):
    assert_same_bits(use(BitMask.from_bool(front.own(KEEP))), use(KEEP))


def test_pytorch_never_takes_a_mask_for_a_scalar(front):
    keep, x = BitMask.from_bool(front.own(KEEP)), torch.tensor(X)
    for use in (
        lambda: torch.where(keep, x, 0),
        lambda: x[keep],
        lambda: x * keep,
        lambda: x.masked_fill(keep, 0),
        lambda: torch.as_tensor(keep, dtype=torch.bool),
    ):
        with pytest.raises((TypeError, RuntimeError, IndexError)):
            use()
    assert (torch.tensor(KEEP) == keep).all() and not (keep != torch.tensor(KEEP)).any()


def test_masks_are_equal_by_shape_and_bits(front):
    keep = BitMask.from_bool(front.own(KEEP))
    spare_bit_set = BitMask(np.packbits(KEEP, bitorder="little") | np.uint8([0, 128]), (3, 5))
    for same in (pickle.loads(pickle.dumps(keep)), copy.copy(keep), spare_bit_set):
        assert (keep == same) is True and (keep != same) is False and hash(keep) == hash(same)
    for other in (BitMask.from_bool(~KEEP), BitMask(keep.bits, (5, 3)), None, "mask"):
        assert (keep == other) is False and (keep != other) is True
    assert BitMask.from_bool(front.own(np.zeros(0, bool)))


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
