"""Attention by the formulas: its blocks, and the precision of its matrix products."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import keepbit.torch as kb
from keepbit import Shard
from keepbit._contract.dropout import check_mask_box
from keepbit._contract.masks import Band
from keepbit._formulas import blocks as plan
from keepbit._operators.attention import ATTENTION, ATTENTION_BACKWARD, AttentionOptions
from keepbit.torch._runtime.formulas import kernels
from tests.cases import Array
from tests.cases.attention import DROP, attention_case
from tests.cases.case import mask
from tests.gpu.device import DEVICE, check_attention

ONE_HEAD = {"heads": (), "sizes": (4, 3)}
BLOCKED = {
    "a window, lengths and a box": attention_case(
        12,
        100,
        **ONE_HEAD,
        causal="lower_right",
        window=(20, 0),
        lengths=Array((12,), "uint8", fill=range(70, 100)),
        shard=Shard((2**40, 100), (2**40 - 12, 0)),
        **DROP,
    ),
    "a block that the band hides": attention_case(
        14, 4, **ONE_HEAD, causal="lower_right", sinks=Array((1,)), return_lse=True
    ),
    "starts and a packed mask, past the first key": attention_case(
        12,
        100,
        **ONE_HEAD,
        causal="lower_right",
        window=(20, 0),
        starts=Array((12,), "uint64", fill=range(60, 90)),
        where=Array((12, 100), "bit", fill="most"),
        softcap=2.0,
    ),
    "groups, a shared mask and a broadcast bias": attention_case(
        9, 33, heads=(1, 2), groups=(2, 1), sizes=(4, 3), bias=Array((33,)), shared_axes=1, **DROP
    ),
    "half types, and keys that only some blocks see": attention_case(
        12, 40, **ONE_HEAD, dtype="float16", where=mask((12, 40), "few"), bias=Array((12, 1), "float16")
    ),
}


@pytest.fixture(autouse=True)
def nothing_is_fused(monkeypatch):
    monkeypatch.setattr("keepbit.torch._runtime.triton.kernels.is_fused", lambda options, arrays: False)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(plan, "BLOCK_QUERIES", 8)
    monkeypatch.setattr(plan, "BLOCK_ELEMENTS", 1000)


@pytest.mark.parametrize("name", BLOCKED)
def test_several_blocks(small_blocks, name):
    check_attention(BLOCKED[name].arguments(), is_fused=False)


class Recorder(TorchDispatchMode):
    """Notes the result of each PyTorch operator."""

    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.results.append((operator.overloadpacket.__name__, result.dtype, result.numel()))
        return result


def recorded(queries=5, keys=7):
    """What the back end asks of PyTorch, forward and backward."""
    q, k = (torch.ones(1, size, 2, device=DEVICE) for size in (queries, keys))
    scores = (1, queries, keys)
    options = AttentionOptions(scores, 1.0, Band(), 0, 0.0, check_mask_box(scores, (), None))
    arrays = {"q": q, "k": k, "v": k, "out": torch.empty_like(q), "stats": torch.empty_like(q)}
    with Recorder() as recorder:
        kernels.run(ATTENTION, options, tuple(arrays), 0, list(arrays.values()))
        arrays |= {"dy": q, "dq": q.clone(), "dk": k.clone(), "dv": k.clone()}
        kernels.run(ATTENTION_BACKWARD, options, tuple(arrays), 0, list(arrays.values()))
    return recorder.results


def product_types():
    return {dtype for name, dtype, _ in recorded() if name == "bmm"}


def test_no_tensor_holds_all_the_scores(small_blocks):
    assert max(size for _, dtype, size in recorded(24, 100) if dtype.is_floating_point) == 8 * 100


def test_autocast_does_not_reach_the_products():
    with torch.autocast(DEVICE, torch.bfloat16):
        assert product_types() == {torch.float32}


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


def test_the_products_are_pytorchs_own_in_float32_and_so_follow_its_tf32_setting(tf32):
    assert product_types() == {torch.float32}
    assert torch.get_float32_matmul_precision() == "high"


def test_a_nan_reaches_no_blind_query_and_no_unseen_key():
    q, k, v = (torch.ones(3, 4, device=DEVICE, requires_grad=True) for _ in range(3))
    with torch.no_grad():
        q[0] = v[0] = k[1] = torch.nan
    where = torch.tensor([[1, 1, 0], [1, 1, 0], [0, 0, 0]], device=DEVICE)
    out = kb.attention(q, k, v, where)
    out.backward(torch.full_like(out, torch.nan))
    assert out[:2].isnan().all()
    for tensor in (out, q.grad, k.grad, v.grad):
        assert not tensor[2].any()


def test_the_mask_is_dropouts(small_blocks):
    # Equal weights and an identity for `v` make the output the dropped weights themselves.
    q, k, v = torch.zeros(2, 11, 1), torch.zeros(1, 45, 1), torch.eye(45)[None]
    out = kb.attention(q.to(DEVICE), k.to(DEVICE), v.to(DEVICE), **DROP)
    keep = kb.keep_mask(out.shape, DROP["dropout_p"], seed=DROP["seed"], device=DEVICE).to_bool()
    assert torch.equal(out != 0, keep)


@pytest.mark.parametrize("heads", [(), (2,), (2, 1)], ids=str)
def test_the_gradient_of_lse_under_vmap(heads):
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, *heads, 3, 4, dtype=torch.float64, generator=generator).to(DEVICE)
    actual = torch.func.jacrev(lambda q: kb.attention(q, k, k, scale=1.0, return_lse=True)[1])(q)
    torch.testing.assert_close(actual, torch.func.jacrev(lambda q: (q @ k.mT).logsumexp(-1))(q))
