"""The functions and modules that share a name with PyTorch's take what they take, and mean the same."""

import copy
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

import keepbit.torch as kt
from tests.torch_ops.calls import assert_same, with_gradients

DROPOUTS = ["dropout", "dropout1d", "dropout2d", "dropout3d"]


class Tagged(torch.Tensor):
    pass


def _outcome(function, x):
    """The axes along which the mask varies, and the number of warnings; or the error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            y = torch.stack([function(x) for _ in range(30)])
        except RuntimeError:
            return RuntimeError
    return [bool(y.diff(dim=axis).any()) for axis in range(1, y.ndim)], min(len(caught), 1)


@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize("rank", range(7))
def test_each_rank_is_read_as_pytorch_reads_it(name, rank):
    torch.manual_seed(0)
    x = torch.ones((2,) * rank)
    assert _outcome(getattr(kt, name), x) == _outcome(getattr(F, name), x)


def test_channel_dropout_is_dropout_with_shared_axes():
    x, shard = torch.ones(4, 5, 2, 3), kt.Shard((9, 9, 2, 3), (5, 1, 0, 0))
    for function, axes in ((kt.dropout2d, (2, 3)), (kt.dropout3d, (1, 2, 3)), (kt.drop_path, (1, 2, 3))):
        expected = kt.dropout(x, 0.5, seed=1, shared_axes=axes, shard=shard)
        assert_same(function(x, 0.5, seed=1, shard=shard), expected)
    assert_same(kt.drop_path(x, 0.5, scale_by_keep=False, seed=1, shard=shard), expected / 2)
    assert_same(kt.drop_path(x * math.inf, 1.0, scale_by_keep=False), torch.zeros_like(x))


@pytest.mark.parametrize(
    "x", [torch.ones(3, 3, dtype=torch.int64), torch.eye(3).to_sparse(), torch.ones(3, 3)]
)
def test_any_tensor_comes_back_itself_when_nothing_drops(x):
    assert kt.dropout(x, training=False) is x
    assert kt.dropout(x, 0) is x
    assert kt.drop_path(x, 0.5, training=False) is x


def test_p_may_be_a_tensor_an_int_or_a_bool():
    x = torch.ones(64)
    assert_same(kt.dropout(x, torch.tensor(0.25), seed=1), kt.dropout(x, 0.25, seed=1))
    assert not kt.dropout(x, 1).any()
    assert kt.Dropout(False)(x) is x
    with pytest.raises(ValueError, match="p is nan"):
        kt.dropout(x, torch.tensor(math.nan))


UNCOVERED = {
    "meta": lambda: torch.ones(2, 8, device="meta"),
    "subclass": lambda: torch.ones(2, 8).as_subclass(Tagged),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)], layout=torch.jagged),
}


@pytest.mark.parametrize("kind", UNCOVERED)
def test_what_no_kernel_covers_goes_to_pytorch(kind):
    x = UNCOVERED[kind]()
    torch.manual_seed(0)
    y = kt.Dropout()(x)
    torch.manual_seed(0)
    expected = F.dropout(x)
    assert (type(y), y.device) == (type(expected), expected.device)
    assert y.is_meta or torch.equal(*(tensor.values() if x.is_nested else tensor for tensor in (y, expected)))


@pytest.mark.parametrize("kind", UNCOVERED)
@pytest.mark.parametrize("keyword", [{"seed": 0}, {"shared_axes": 0}, {"return_mask": True}], ids=str)
def test_keepbit_s_own_keywords_are_never_ignored(kind, keyword):
    with pytest.raises(TypeError, match=f"input is a .* cannot honour {next(iter(keyword))}="):
        kt.dropout(UNCOVERED[kind](), **keyword)


def test_channel_dropout_hands_over_too():
    assert type(kt.dropout1d(UNCOVERED["subclass"]())) is Tagged
    with pytest.raises(TypeError, match="cannot honour seed="):
        kt.dropout1d(UNCOVERED["meta"](), seed=0)


def test_symbolic_tracing_sees_pytorch_s_dropout():
    graph = torch.fx.symbolic_trace(lambda x: kt.dropout(x, 0.5)).graph
    assert F.dropout in [node.target for node in graph.nodes]


def _attention_inputs(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((2, 3, 4, 8), (5, 8), (3, 5, 2)), {}),
        (((2, 1, 4, 8), (2, 3, 5, 8), (1, 1, 5, 2)), {"is_causal": True}),
        (((4, 8), (2, 5, 8), (2, 5, 2)), {"scale": torch.tensor(0.5)}),
        (((2, 6, 4, 8), (2, 2, 5, 8), (2, 2, 5, 8)), {"enable_gqa": True}),
        (((2, 6, 4, 8), (2, 1, 5, 8), (2, 3, 5, 8)), {"enable_gqa": True}),
        (((2, 3, 4, 8),) * 3, {"attn_mask": torch.eye(4) == 0}),
        (((2, 3, 4, 8),) * 3, {"attn_mask": torch.eye(4, dtype=torch.float64).expand(3, 4, 4)}),
        (((2, 3, 4, 8), (2, 3, 0, 8), (2, 3, 0, 8)), {}),
    ],
)
def test_sdpa_means_what_pytorch_s_does(shapes, options):
    def through(module, **own):
        function = module.scaled_dot_product_attention
        return with_gradients(lambda *qkv: function(*qkv, **options, **own), _attention_inputs(*shapes))

    assert_close(through(kt, seed=0), through(F))  # with a seed, it cannot have handed over


def test_a_mask_and_is_causal_both_apply():
    q, k, v = _attention_inputs((2, 4, 8), (2, 6, 8), (2, 6, 8))
    mask = torch.tensor([True, False, True, True, True, True])
    expected = F.scaled_dot_product_attention(q, k, v, mask.expand(4, 6).tril())
    assert_close(kt.scaled_dot_product_attention(q, k, v, mask, is_causal=True), expected)


@pytest.mark.parametrize(
    ("heads", "options", "error"),
    [
        ((2, 2, 2), {"scale": -0.5}, ValueError),
        ((2, 2, 2), {"scale": 0.0}, ValueError),
        ((6, 2, 3), {"enable_gqa": True}, ValueError),
        ((2, 2, 2), {"attn_mask": causal_lower_right(4, 5)}, TypeError),
    ],
    ids=["negative scale", "zero scale", "unequal groups", "subclass"],
)
def test_sdpa_hands_over_unless_it_has_a_seed(heads, options, error):
    inputs = _attention_inputs((1, heads[0], 4, 8), (1, heads[1], 5, 8), (1, heads[2], 5, 8))
    assert_same(*(module.scaled_dot_product_attention(*inputs, **options) for module in (kt, F)))
    with pytest.raises(error, match="cannot honour seed="):
        kt.scaled_dot_product_attention(*inputs, dropout_p=0.1, seed=1, **options)


@pytest.mark.parametrize(("heads", "enable_gqa"), [((6, 4, 4), True), ((6, 2, 2), False), ((6, 6, 3), False)])
@pytest.mark.parametrize("caught_as", [ValueError, RuntimeError])
def test_sdpa_shows_heads_that_do_not_fit(heads, enable_gqa, caught_as):
    with pytest.raises(caught_as, match=rf"\(6, 4, 8\), \({heads[1]}, 4, 8\)"):
        kt.scaled_dot_product_attention(*(torch.ones(count, 4, 8) for count in heads), enable_gqa=enable_gqa)


def test_sdpa_refuses_an_integer_mask():
    with pytest.raises(TypeError, match="attn_mask has type int64"):
        kt.scaled_dot_product_attention(*[torch.ones(4, 4)] * 3, torch.ones(4, 4, dtype=torch.int64))


MODULES = [
    (kt.Dropout(0.3, shared_axes=-1), lambda x: kt.dropout(x, 0.3, shared_axes=-1), 3),
    (kt.Dropout1d(0.3), lambda x: kt.dropout1d(x, 0.3), 3),
    (kt.Dropout2d(0.3, inplace=True), lambda x: kt.dropout2d(x, 0.3), 4),
    (kt.Dropout3d(0.3), lambda x: kt.dropout3d(x, 0.3), 5),
    (kt.DropPath(0.3, scale_by_keep=False), lambda x: kt.drop_path(x, 0.3, scale_by_keep=False), 2),
]


@pytest.mark.parametrize(("module", "function", "rank"), MODULES, ids=[repr(row[0]) for row in MODULES])
def test_a_module_calls_its_function_and_pickles_under_its_public_name(module, function, rank):
    name, pickled = type(module).__name__, pickle.dumps(module, protocol=0)
    assert f"keepbit.torch\n{name}\n".encode() in pickled
    assert b"keepbit.torch._" not in pickled
    assert isinstance(module, getattr(nn, name, nn.Module))
    x = torch.ones(32, *(3,) * (rank - 1))
    for twin in (pickle.loads(pickled), copy.deepcopy(module)):
        torch.manual_seed(0)
        y = twin(x.clone())
        torch.manual_seed(0)
        assert_same(y, function(x))
        assert twin.eval()(x) is x


@pytest.mark.parametrize("kind", [kt.Dropout, kt.Dropout1d, kt.Dropout2d, kt.Dropout3d, kt.DropPath])
@pytest.mark.parametrize("p", [math.nan, -0.1, 1.1])
def test_a_module_refuses_a_wrong_p_at_once(kind, p):
    with pytest.raises(ValueError, match=f"p is {p}"):
        kind(p)
