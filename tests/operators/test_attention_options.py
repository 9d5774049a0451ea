"""Joining pieces by their `lse`, and the work and scratch that attention's plans take."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import keepbit
from keepbit._cpu.attention.plan import plan_attention
from keepbit._strides.axes import contiguous
from tests import cases, reference
from tests.cases import Array
from tests.cases.attention import DROP, attention_case


@pytest.mark.parametrize("band", [{}, {"causal": "lower_right", "window": (40, 0)}])
def test_pieces_of_the_keys_join_to_the_whole(front, band):
    arguments = attention_case(50, 90, sinks=Array((2,)), softcap=4.0, **band, **DROP).arguments()
    whole, pieces = front.attention(**arguments)[0], []
    for start, end in ((0, 7), (7, 7), (7, 66), (66, 90)):
        own = {name: arguments[name][..., start:end, :] for name in "kv"}
        own |= {"shard": keepbit.Shard((2, 2, 50, 90), (0, 0, 0, start)), "return_lse": True}
        given = {name: value for name, value in (arguments | own).items() if name != "sinks" or start == 0}
        pieces.append(front.attention(**given)[0])
    outs, lses = map(np.stack, zip(*pieces, strict=True))
    np.testing.assert_allclose(
        (keepbit.masked_softmax(lses, axis=0)[..., None] * outs).sum(0), whole, atol=2e-6
    )


def test_a_sink_of_minus_infinity_is_none(front):
    arguments = attention_case(19, 37, lengths=np.array([0, 20]), return_lse=True, **DROP).arguments()
    results, backward = front.attention(**arguments, sinks=np.full(2, -np.inf, np.float32))
    for actual, expected in zip(results, front.attention(**arguments)[0], strict=True):
        cases.assert_same_bits(actual, expected)
    assert not backward(cases.output_gradient(results))[-1].any()


def test_an_empty_row_gives_its_sink_and_ignores_its_query(front):
    arguments = attention_case(3, 5, lengths=np.array([0, 5]), sinks=Array((2,)), return_lse=True).arguments()
    arguments["q"][0] = np.nan
    (out, lse), backward = front.attention(**arguments)
    dy, dlse = cases.output_gradient((out, lse))
    dy[0] = np.nan
    assert not out[0].any() and (lse[0] == arguments["sinks"][:, None]).all()
    gradients = backward((dy, dlse))
    dy[0] = 0
    cases.check_attention_backward(gradients, (dy, dlse), arguments)


@pytest.mark.parametrize("size", [1024, 4097])
def test_very_wide_heads_err_no_more_than_twice_as_much_as_pytorch(size):
    arguments = attention_case(48, 64, heads=(1, 2), sizes=(size, size)).arguments()
    exact = reference.attention(**arguments)
    theirs = F.scaled_dot_product_attention(*map(torch.from_numpy, arguments.values())).numpy()
    assert np.linalg.norm(keepbit.attention(**arguments) - exact) < 2 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize("threads", [3, 16])
@pytest.mark.parametrize(
    ("heads", "groups", "keys", "dtype"),
    [((1, 4), (1, 1), 300, "float32"), ((2, 6), (2, 2), 300, "bfloat16"), ((1, 4), (1, 4), 1100, "float32")],
)
def test_a_bias_that_heads_share_gets_its_gradient(
    set_threads, monkeypatch, heads, groups, keys, dtype, threads
):
    monkeypatch.setattr("keepbit._cpu.attention.plan._SPARE_ELEMENTS", 1)  # so that groups take turns
    set_threads(threads)
    case = attention_case(301, keys, heads=heads, groups=groups, dtype=dtype, bias=Array((301, keys)), **DROP)
    arguments = case.arguments()
    dy = cases.output_gradient(arguments["q"])
    cases.check_attention_backward(
        keepbit.attention_backward(dy, **arguments, return_dbias=True), dy, arguments
    )


@pytest.mark.parametrize(("heads", "groups"), [(4, 1), (4, 4), (64, 64), (128, 1)])
def test_no_thread_has_a_copy_of_a_large_dbias(heads, groups):
    by_query, by_key, bias = (
        contiguous("float32", s) for s in [(heads, 2048, 16), (groups, 2048, 16), (2048, 2048)]
    )
    arrays = dict.fromkeys(("q", "out", "dy", "dq"), by_query) | dict.fromkeys(("k", "v", "dk", "dv"), by_key)
    arrays |= {"bias": bias, "dbias": bias}
    scores = (heads, 2048, 2048)
    plan = plan_attention(tuple(arrays.items()), scores, scores, False, 64)
    assert plan.schedule.shared_bytes < 2 * 4 * 2048**2  # the copies of dk and dv may take as much as one
    assert plan.group_sets * plan.splits.rows * plan.splits.keys >= 16
