"""Fused attention: its tiles, what it skips, what it leaves to the formulas, and its settings."""

import numpy as np
import pytest
import torch

import keepbit.torch as kb
from keepbit import Shard
from keepbit._gpu.attention import plan
from keepbit._gpu.launch import Launch
from tests import reference
from tests.cases import Array
from tests.cases.attention import DROP, attention_case, sized_logits
from tests.cases.case import mask
from tests.gpu.device import DEVICE, INTERPRETED, check_attention

pytestmark = [pytest.mark.compiles, pytest.mark.interpreted]

FORWARD, BACKWARD = ["attention_kernel"], ["attention_dq_kernel", "attention_dk_dv_kernel"]
ONE_HEAD = {"heads": (), "sizes": (5, 3)}
TILED = {
    "full tiles between edge tiles": attention_case(60, 110, **ONE_HEAD, causal="upper_left", window=(50, 0)),
    "a mask whose rows start on words": attention_case(20, 64, **ONE_HEAD, dtype="bfloat16", **DROP),
    "a far box, whose rows start inside words": attention_case(
        17, 35, **ONE_HEAD, shard=Shard((2**40, 77), (2**40 - 17, 9)), return_lse=True, **DROP
    ),
    "queries that the band hides": attention_case(
        40, 5, **ONE_HEAD, causal="lower_right", sinks=Array((1,)), return_lse=True
    ),
    "bounds that leave gaps": attention_case(
        20,
        100,
        **ONE_HEAD,
        starts=Array((20,), "uint64", fill=range(100)),
        causal="lower_right",
        window=(70, 0),
        lengths=Array((20,), "uint8", fill=range(110)),
    ),
    "a packed mask and a soft cap": attention_case(
        20, 40, **ONE_HEAD, where=Array((20, 40), "bit", fill="few"), softcap=2.0, scale=1.0
    ),
    "a bias that heads and queries share": attention_case(
        17, 33, heads=(2,), groups=(1,), dtype="float16", where=mask((33,)), bias=Array((33,))
    ),
    "a bias that keys share": attention_case(17, 33, **ONE_HEAD, bias=Array((17, 1)), return_lse=True),
    "huge logits": sized_logits(2, "huge", 40),
    "huge logits in a half type": sized_logits(5, "huge", 40, dtype="bfloat16"),
    "keys that the batch shares": attention_case(3, 5, heads=(2, 2), groups=(1, 1), bias=Array((2, 3, 5))),
}


@pytest.fixture
def small_tiles(monkeypatch):
    tiles = plan.Tiles(*[plan.Tile(16, 32, 4, 2)] * 3)
    for table in ("HALF_TILES", "FLOAT32_TILES"):
        monkeypatch.setattr(plan, table, {256: tiles})


def leaves(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype).requires_grad_() for shape in shapes]


def both_ways(q, k, v, **options):
    out = kb.attention(q, k, v, **options)
    return out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out))


@pytest.mark.parametrize("name", TILED)
def test_several_tiles(small_tiles, launches, name):
    check_attention(TILED[name].arguments())
    assert launches[:3] == FORWARD + BACKWARD


@pytest.mark.parametrize(
    ("shapes", "dtype", "p", "expected"),
    [
        ([(3, 256)] * 3, torch.float16, 0.0, FORWARD + BACKWARD),
        ([(3, 257)] * 3, torch.float16, 0.0, []),
        ([(3, 4), (3, 4), (3, 129)], torch.float32, 0.0, []),
        ([(3, 4)] * 3, torch.float64, 0.0, []),
        ([(3, 4)] * 3, torch.float32, 1.0, []),
        ([(1, 1, 3, 4), (2, 1, 3, 4), (2, 1, 3, 4)], torch.float32, 0.0, FORWARD),
        ([(2, 1, 3, 4), (1, 1, 3, 4), (2, 1, 3, 4)], torch.float32, 0.0, FORWARD),
    ],
    ids=["widest", "wide keys", "wide values", "float64", "p=1", "broadcast q", "k unlike v"],
)
def test_what_is_fused(launches, shapes, dtype, p, expected):
    both_ways(*leaves(*shapes, dtype=dtype), dropout_p=p)
    assert [name for name in launches if name != "keep_mask_kernel"] == expected  # the formulas draw masks


def test_the_mask_is_dropouts(small_tiles):
    # Equal weights and an identity for `v` make the output the dropped weights themselves.
    q, k, v = torch.zeros(2, 11, 1), torch.zeros(1, 45, 1), torch.eye(45)[None]
    out = kb.attention(q.to(DEVICE), k.to(DEVICE), v.to(DEVICE), **DROP)
    keep = kb.keep_mask(out.shape, DROP["dropout_p"], seed=DROP["seed"], device=DEVICE).to_bool()
    assert torch.equal(out != 0, keep)


@pytest.mark.parametrize("above", [False, True])
def test_a_weight_that_the_sure_calls_leave_undecided(above):
    # A draw that starts with 11 zeros is a float64, so `p` can meet it exactly.
    index = int(np.argmin(reference.keep_at(np.arange(2**15), 2.0**-11, 3)))
    p, one = (reference.uniform_at(index, 3) + above) / 2**64, torch.ones(1, 1, device=DEVICE)
    out = kb.attention(one, one, one, dropout_p=p, seed=3, shard=Shard((2**15, 1), (index, 0)))
    assert (out.item() == 0) == above


@pytest.mark.parametrize("hidden_by", ["where", "bias", "lengths", "band"])
def test_a_nan_reaches_no_blind_query_and_no_unseen_key(hidden_by):
    """The first query sees nothing, and no query sees the last key."""
    visible = torch.tensor([[0, 0, 0], [1, 0, 0], [1, 1, 0]], device=DEVICE)
    options = {
        "where": {"where": visible},
        "bias": {"bias": visible.log()},
        "lengths": {"lengths": visible.sum(1)},
        "band": {"causal": True, "shard": Shard((4, 4), (0, 1)), "return_lse": True},
    }[hidden_by]

    def results(query, key):
        q, k, v, dy = leaves(*[(3, 4)] * 4)
        with torch.no_grad():
            q[query] = dy[query] = k[key] = v[key] = torch.nan
        out = kb.attention(q, k, v, **options)
        out = out[0] if hidden_by == "band" else out
        return out, *torch.autograd.grad(out, (q, k, v), dy)

    torch.testing.assert_close(results(0, 2), results([], []), rtol=0, atol=0)
    out, dq, dk, dv = results(1, 1)
    assert out[1:].isnan().all()
    assert not torch.cat([out[0], dq[0], dk[2], dv[2]]).any()


@pytest.mark.parametrize("spoiled", ["q", "k", "v", "dy"])
@pytest.mark.parametrize(
    ("hidden_by", "value", "softcap"), [("bounds", torch.nan, None), ("where", torch.inf, 2.0)]
)
def test_what_is_not_finite_stays_in_its_own_document(spoiled, hidden_by, value, softcap):
    starts = torch.arange(6, device=DEVICE) // 3 * 3
    options = {
        "bounds": {"starts": starts, "lengths": starts + 3},
        "where": {"where": starts[:, None] == starts},
    }

    def results(value):
        arrays = dict(zip(("q", "k", "v", "dy"), leaves(*[(6, 4)] * 4), strict=True))
        arrays[spoiled].detach()[1, 2] = value
        *inputs, dy = arrays.values()
        out = kb.attention(*inputs, **options[hidden_by], softcap=softcap)
        return torch.stack([out, *torch.autograd.grad(out, inputs, dy)])

    found = results(value)
    assert torch.equal(found[:, 3:], results(1.0)[:, 3:])
    is_capped = softcap is not None and spoiled in ("q", "k")
    assert found.isfinite().all() if is_capped else found[1:, 1].isnan().all()


@pytest.mark.skipif(not INTERPRETED, reason="counts the interpreter's products")
@pytest.mark.parametrize("hidden_by", ["window", "bounds", "where"])
def test_hidden_tiles_are_skipped(small_tiles, monkeypatch, hidden_by):
    from triton.runtime.interpreter import InterpreterBuilder

    products, multiply = [], InterpreterBuilder.create_dot
    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda *given: products.append(1) or multiply(*given)
    )
    starts = torch.arange(96) // 32 * 32
    options = {
        "window": {"window": (0, 0)},
        "bounds": {"starts": starts, "lengths": starts + 32},
        "where": {"where": starts[:, None] == starts},
    }[hidden_by]
    both_ways(*leaves(*[(96, 4)] * 3), **options)
    assert len(products) == 6 * (2 + 3 + 4)  # 6 of the 18 tiles, in the three kernels


@pytest.mark.skipif(torch.version.hip is not None, reason="AMD's float32 products never take TF32")
def test_float32_follows_pytorchs_tf32_setting_at_each_call(monkeypatch):
    precisions, before = [], torch.get_float32_matmul_precision()
    monkeypatch.setattr(
        Launch, "start", lambda launch, *_: precisions.append(launch.arguments["FORM"].precision)
    )
    inputs = leaves(*[(7, 11)] * 3)
    try:
        for setting in ("highest", "high", "highest"):
            torch.set_float32_matmul_precision(setting)
            both_ways(*inputs)
    finally:
        torch.set_float32_matmul_precision(before)
    assert precisions == ["ieee"] * 3 + ["tf32"] * 3 + ["ieee"] * 3


@pytest.mark.skipif(torch.version.hip is not None, reason="AMD's float32 products never take TF32")
@pytest.mark.parametrize("forward_has_tf32", [False, True])
def test_backward_repeats_a_forward_that_had_the_other_precision(monkeypatch, launches, forward_has_tf32):
    settings = iter([forward_has_tf32, *[not forward_has_tf32] * 3])
    monkeypatch.setattr("keepbit.torch._runtime.triton.kernels.allows_tf32", lambda: next(settings))
    inputs = leaves(*[(2, 7, 11)] * 3)
    mixed = both_ways(*inputs, **DROP)
    assert launches == FORWARD + FORWARD + BACKWARD
    assert all(map(torch.equal, mixed[1:], both_ways(*inputs, **DROP)[1:]))
