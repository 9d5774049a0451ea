"""Any box of the result equals that slice of the whole's result."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keepbit
from keepbit import Shard
from tests import cases, reference
from tests.cases import Array, Case, assert_same_bits
from tests.cases.attention import DROP, attention_case
from tests.operators.strategies import axis_sets, boxes, floats, layouts, seeds, shapes

probabilities = st.sampled_from([0.1, 0.5, 0.77])


def slices(shape, shard):
    return tuple(slice(at, at + size) for at, size in zip(shard.start, shape, strict=True))


@settings(max_examples=120)
@given(st.data(), shapes([1, 5, 16, 31, 32, 33, 64, 100]), floats, layouts, probabilities, seeds)
def test_a_box_is_a_slice_of_the_whole(front, data, whole, dtype, layout, p, seed):
    shape, shard = data.draw(boxes(whole))
    box = slices(shape, shard)
    options = {"p": p, "seed": seed, "shared_axes": data.draw(axis_sets(len(whole)))}
    x, residual = Case(x=Array(whole, dtype, layout), residual=Array(whole, dtype)).arguments().values()

    expected, whole_keep, _ = front.dropout(x=x, **options)
    y, keep, backward = front.dropout(x=x[box], shard=shard, **options)
    assert_same_bits(y, expected[box])
    assert_same_bits(backward(x[box]), expected[box])

    expected_keep = np.broadcast_to(front.array(whole_keep.to_bool()), whole)[box]
    for mask in (keep, front.call("keep_mask", shape=shape, shard=shard, **options)):
        assert_same_bits(np.broadcast_to(front.array(mask.to_bool()), shape), expected_keep)

    added = front.call("dropout_add", x=x[box], residual=residual[box], shard=shard, **options)
    assert_same_bits(front.array(added), reference.dropout_add(x, residual, **options)[box])


@settings(max_examples=100)
@given(
    st.data(),
    st.sampled_from(
        [(2**63 - 1,), (2**31 + 1, 2**31 + 7), (2**55, 37), (3, 2**40 + 5), (2**20 + 1, 5, 2**40 - 1)]
    ),
    layouts,
    probabilities,
    seeds,
)
def test_boxes_of_a_whole_too_large_to_hold(front, data, whole, layout, p, seed):
    shape, shard = data.draw(boxes(whole))
    arguments = Case(x=Array(shape, layout=layout), p=p, seed=seed, shard=shard).arguments()
    y, keep, _ = front.dropout(**arguments)
    assert_same_bits(y, reference.dropout(**arguments))
    cases.check_bits(front.array(keep.bits), arguments)


@pytest.mark.parametrize("edge", [2**31, 2**32, 2**37, 2**38, 2**62])
def test_boxes_across_an_edge_of_the_counter(front, edge):
    for before in (1, 31, 32, 33, 100, 255, 257, 1000):
        row, column = divmod(edge - before, 1009)
        for shape, shard in [
            ((1100,), Shard((edge + 2000,), (edge - before,))),
            ((5, 1009 - column), Shard((row + 3, 1009), (row - 2, column))),
        ]:
            arguments = {"x": np.ones(shape, np.float32), "p": 0.1, "seed": 42, "shard": shard}
            assert_same_bits(front.dropout(**arguments)[0], reference.dropout(**arguments))


@pytest.mark.parametrize(("axis", "ranks"), list(itertools.product([0, 1], [2, 3, 4, 11])))
def test_joined_shards_equal_the_whole(front, axis, ranks):
    x = np.ones((8, 8), np.float32)
    pieces, start = [], [0, 0]
    for piece in np.array_split(x, ranks, axis):
        pieces.append(front.dropout(x=piece, p=0.5, seed=1, shard=Shard(x.shape, start))[0])
        start[axis] += piece.shape[axis]
    assert_same_bits(np.concatenate(pieces, axis), reference.dropout(x, 0.5, seed=1))


def test_start_is_ignored_on_a_shared_axis(front):
    x, options = np.ones((2, 40), np.float32), {"p": 0.5, "seed": 1, "shared_axes": 0}
    y, _, _ = front.dropout(x=x, shard=Shard((4, 40), (99, 0)), **options)
    assert_same_bits(y, reference.dropout(x, **options))


@settings(max_examples=30)
@given(
    st.data(),
    st.sampled_from([(50, 37), (37, 50), (110, 140)]),
    st.sampled_from([{}, {"causal": "upper_left"}, {"causal": "lower_right", "window": (9, 0)}]),
    axis_sets(2),
)
def test_attention_cut_across_batch_heads_and_queries(front, data, lengths, band, shared_axes):
    queries, keys = lengths
    whole = attention_case(queries, keys, heads=(2, 3), dtype="float64", **band, **DROP).arguments()
    whole["shared_axes"] = shared_axes
    shape, shard = data.draw(boxes((2, 3, queries)))
    box = slices(shape, shard)
    local = {"q": whole["q"][box], "k": whole["k"][box[:2]], "v": whole["v"][box[:2]]}
    out, backward = front.attention(**whole | local, shard=Shard((*shard.shape, keys), (*shard.start, 0)))

    # With `dy` zero outside the box, the whole's gradients are the box's.
    expected, whole_backward = front.attention(**whole)
    dy = np.zeros_like(expected)
    dy[box] = cases.output_gradient(out)
    dq, dk, dv = whole_backward(dy)
    exact = expected[box], dq[box], dk[box[:2]], dv[box[:2]]
    for actual, wanted in zip((out, *backward(dy[box])), exact, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-13)


@pytest.mark.parametrize("causal", [False, "upper_left"])
def test_the_last_queries_of_the_longest_whole_see_their_key(causal):
    q, v = np.ones((2, 4), np.float32), np.full((1, 4), 3, np.float32)
    out = keepbit.attention(q, v, v, causal=causal, shard=Shard((2**63 - 1, 1), (2**63 - 3, 0)))
    np.testing.assert_array_equal(out, np.full((2, 4), 3))


def test_an_empty_mask_may_have_huge_other_axes():
    assert keepbit.keep_mask((0, 2**62, 4, 4), 0.5, seed=0).nbytes == 0
