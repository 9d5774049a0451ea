"""Each operator on `DTensor`s against the same call on whole tensors. Every rank runs every check."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import keepbit.torch as kt
from keepbit.torch._dtensor.cuts import Operand
from keepbit.torch._dtensor.split import Split
from tests.distributed.meshes import Communications, R, compare, line, randn, spread


def check_dropout_on_every_axis_with_uneven_and_empty_pieces():
    x = randn(5, 2, 1, 37)
    singles = [(R,), *[(Shard(axis),) for axis in range(4)]]
    pairs = [(Shard(0), Shard(3)), (Shard(3), Shard(3)), (R, Shard(1)), (Shard(1), Shard(1))]
    for placements, axes in itertools.product(singles + pairs, [(), (0, 3)]):
        drop = functools.partial(kt.dropout, p=0.4, seed=5, shared_axes=axes)
        assert compare(drop, [x], [placements], exact=True).placements == placements


def check_the_family():
    def in_place(x):
        y = x * 2
        assert kt.dropout(y, 0.4, inplace=True, seed=1) is y
        return y

    functions = [
        in_place,
        lambda x: kt.dropout(x.transpose(0, 2), 0.4, seed=torch.tensor(1)).transpose(0, 2).reshape(x.shape),
        lambda x: kt.dropout2d(x, 0.4, seed=1),
        lambda x: kt.drop_path(x, 0.4, seed=1),
        lambda x: kt.drop_path(x, 0.4, scale_by_keep=False, seed=1),
        lambda x: kt.apply_mask(x, kt.dropout(x, 0.4, seed=1, return_mask=True)[1], 0.4),
        lambda x: kt.apply_mask(x, kt.keep_mask((7, 1, 3, 2), 0.4, seed=1).to_bool(), 0.4),
        lambda x: kt.apply_mask(x, kt.keep_mask((7, 5, 1, 2), 0.4, seed=1), 0.4),
    ]
    for function, axis in itertools.product(functions, (0, 1)):
        compare(function, [randn(7, 5, 3, 2)], [(Shard(axis),)], exact=True)


def check_a_rank_s_own_mask_serves_only_its_own_box():
    ranks = dist.get_world_size()
    x = randn(ranks, 2 * ranks, 5)

    def own_mask(*placements, **options):
        return kt.dropout(spread(x, *placements), 0.4, seed=1, return_mask=True, **options)[1]

    def copies(keep):
        pickled = pickle.loads(pickle.dumps(keep))
        return keep, pickled, copy.copy(keep), copy.deepcopy(keep), tree_map(torch.clone, keep)

    for keep, shared_axes in ((own_mask(R), ()), (own_mask(Shard(0), shared_axes=0), 0)):
        y = kt.apply_mask(spread(x, Shard(1)), keep, 0.4)
        assert torch.equal(y.full_tensor(), kt.dropout(x, 0.4, seed=1, shared_axes=shared_axes))
    for placement in (R, Shard(1)):  # a piece of size 1 is no shared axis
        for keep in copies(own_mask(Shard(0))):
            with pytest.raises(ValueError, match="keep was drawn for the piece"):
                kt.apply_mask(spread(x, placement), keep, 0.4)
    whole = kt.dropout(x, 0.4, seed=1)
    for keep in copies(own_mask(Shard(0))):
        assert torch.equal(kt.apply_mask(spread(x, Shard(0)), keep, 0.4).full_tensor(), whole)
        assert torch.equal(
            kt.apply_mask(spread(x, Shard(0)).to_local(), keep, 0.4)[0], whole[dist.get_rank()]
        )
        for call in (lambda k: kt.apply_mask(x, k, 0.4), lambda k: kt.masked_softmax(spread(x, Shard(1)), k)):
            with pytest.raises(ValueError, match="pass the whole's mask from keep_mask"):
                call(keep)
    assert torch.equal(kt.apply_mask(x, kt.keep_mask(x.shape, 0.4, seed=1), 0.4), whole)

    # Pieces of one shape, in the opposite order. Only a middle rank has the same one.
    backwards = DeviceMesh("cpu", list(range(ranks - 1, -1, -1)))
    other = distribute_tensor(x.detach(), backwards, [Shard(1)], src_data_rank=None)
    keep = own_mask(Shard(1))
    if 2 * dist.get_rank() != ranks - 1:
        with pytest.raises(ValueError, match="keep was drawn for the piece"):
            kt.apply_mask(other, keep, 0.4)
    assert b"keepbit._" not in pickle.dumps(keep)


def check_dropout_add():
    def function(x, residual, bias):
        return kt.dropout_add(x, residual, 0.4, bias=bias, seed=2)

    wholes = [randn(5, 7), randn(5, 7), randn(7)]
    for placements in (
        [(Shard(0),), (Shard(0),), (R,)],
        [(Shard(1),), (R,), (Shard(0),)],
        [(R,), (Shard(0),), ()],
        [(Shard(0), Shard(1)), (Shard(0), R), (R, R)],
    ):
        compare(function, wholes, placements)


def check_dropout_linear_by_samples_rows_and_columns():
    def function(x, weight, bias):
        return kt.dropout_linear(x, weight, bias, p=0.4, seed=3)

    wholes = [randn(3, 2, 7), randn(5, 7), randn(5)]
    for placements in (
        [(Shard(0),), (R,), (R,)],
        [(R,), (Shard(0),), (Shard(0),)],
        [(Shard(2),), (Shard(1),), (R,)],
        [(Shard(2), R), (Shard(1), Shard(0)), ()],
    ):
        compare(function, wholes, placements)


def check_one_rank_adds_the_bias_of_a_split_product():
    bias = torch.tensor([1, -torch.inf], dtype=torch.float64, requires_grad=True)
    for width in (0, 7):
        wholes = [randn(3, width), randn(2, width), bias]
        compare(functools.partial(kt.dropout_linear, p=0.4, seed=3), wholes, [(Shard(1),), (Shard(1),), (R,)])


def check_a_broadcast_mask_is_not_expanded():
    x = spread(randn(4, 1, 6), Shard(0))
    where = (torch.arange(6) < 4).expand(x.shape)
    for mask in (where, DTensor.from_local(where, line(), [R])):
        operands = [Operand("x", x, range(3)), Operand("where", mask, range(3))]
        assert Split(x.shape, operands, {}).local(operands[1]).untyped_storage().nbytes() == 6


def check_softmax():
    wholes = [randn(3, 5, 6), torch.rand(3, 1, 6) < 0.8, torch.tensor([6, 0, 4]), randn(5, 6)]
    for softmax in (kt.masked_softmax, kt.masked_log_softmax):

        def function(x, where, lengths, bias, softmax=softmax):
            return softmax(x, where, lengths=lengths, bias=bias, causal="lower_right", window=(3, 0))

        compare(function, wholes, [(Shard(0),), (Shard(0),), (Shard(0),), (R,)])
        compare(function, wholes, [(Shard(1),), (), (), ()])
        compare(function, wholes, [(Shard(0), Shard(1)), (), (R, R), (R, Shard(0))])
    compare(lambda x: kt.masked_softmax(x, axis=0), [randn(4, 5)], [(Shard(1),)])


def check_attention():
    def function(q, k, v, bias, where):
        options = {"causal": "lower_right", "lengths": [6, 2, 5], "dropout_p": 0.3, "seed": 4}
        return kt.attention(q, k, v, where, bias=bias, **options)

    ranks = dist.get_world_size()
    for heads, groups, placed, keys_placed in (
        (4, 2, (Shard(0),), (Shard(0),)),
        (5, 5, (Shard(1),), (Shard(1),)),
        (2 * ranks, ranks, (Shard(1),), (Shard(1),)),
        (10, 5, (Shard(1),), (R,)),  # a cut runs through a group
        (2, 1, (Shard(1),), (R,)),
        (2, 2, (Shard(2),), (R,)),
        (4, 4, (Shard(0), Shard(1)), (Shard(0), Shard(1))),
    ):
        wholes = [randn(3, heads, 5, 4), randn(3, groups, 6, 4), randn(3, groups, 6, 2), randn(heads, 5, 6)]
        placements = [placed, keys_placed, keys_placed, (R,) * len(placed), ()]
        assert compare(function, [*wholes, torch.rand(3, 1, 1, 6) < 0.8], placements).placements == placed


def check_attention_with_sinks_and_lse():
    def function(q, k, v, sinks):
        where = kt.BitMask.from_bool(torch.arange(6) != 4)
        options = {"starts": [0, 2, 1], "softcap": 2.0, "dropout_p": 0.3, "seed": 4, "return_lse": True}
        out, lse = kt.attention(q, k, v, where, sinks=sinks, **options)
        return out + lse.unsqueeze(-1)

    wholes = [randn(3, 5, 5, 4), randn(3, 5, 6, 4), randn(3, 5, 6, 2), randn(5)]
    compare(function, wholes, [(Shard(1),), (Shard(1),), (Shard(1),), (Shard(0),)])
    compare(function, wholes, [(Shard(2),), (R,), (R,), (R,)])


def check_sdpa_keeps_the_order_of_q():
    def function(x):
        q = x.transpose(1, 2)
        return kt.scaled_dot_product_attention(q, q, q, None, 0.3, True, seed=4).transpose(1, 2)

    y = compare(function, [randn(2, 5, 4, 3)], [(Shard(2),)])
    assert y.is_contiguous()
    assert y.to_local().is_contiguous()


def check_partial_is_reduced_first():
    parts = [torch.randint(9, (6, 8)).double() for _ in range(dist.get_world_size())]
    x = DTensor.from_local(parts[dist.get_rank()], line(), [Partial()])
    for function in (functools.partial(kt.dropout, seed=1), kt.masked_softmax):
        y = function(x)
        assert y.placements == (R,)
        assert torch.equal(y.to_local(), function(sum(parts)))
    assert torch.equal(
        kt.dropout(x.T, seed=1).T.view(-1).to_local(), kt.dropout(sum(parts).T, seed=1).T.view(-1)
    )
    y = kt.dropout_add(x, spread(parts[0], Shard(0)), 0.5, seed=1)
    assert y.placements == (Shard(0),)
    assert torch.equal(y.full_tensor(), kt.dropout_add(sum(parts), parts[0], 0.5, seed=1))


def check_a_drawn_seed_is_the_first_rank_s_for_one_broadcast_an_axis():
    x = randn(4, 4, 6, 3)
    for function in (kt.Dropout(), lambda x: kt.attention(x, x, x, dropout_p=0.5)):
        for placements in ((Shard(1),), (R,), (Shard(0), Shard(1))):
            pieces = spread(x, *placements)
            torch.manual_seed(0)
            expected = function(x)
            torch.manual_seed(dist.get_rank())
            with Communications() as communications:
                y = function(pieces)
                y.backward(torch.ones_like(y))
            assert communications.seen == [("broadcast", 8) for size in pieces.device_mesh.shape if size > 1]
            assert_close(y.full_tensor(), expected)


def check_a_mesh_s_first_rank_need_not_be_its_lowest():
    last = dist.get_world_size() - 1
    x = DTensor.from_local(torch.ones(99), DeviceMesh("cpu", list(range(last, -1, -1))), [R], run_check=False)
    torch.manual_seed(last)
    expected = kt.dropout(torch.ones(99))
    torch.manual_seed(dist.get_rank())
    assert torch.equal(kt.dropout(x).to_local(), expected)


def check_a_collective_s_pending_result_counts_as_plain():
    x = spread(torch.ones(8, 8), Shard(0)).redistribute(placements=[R], async_op=True).to_local()
    assert type(x) is not torch.Tensor
    assert torch.equal(kt.dropout(x, seed=1), kt.dropout(torch.ones(8, 8), seed=1))


def check_a_checkpoint_replays_the_common_seed():
    torch.manual_seed(dist.get_rank())
    for use_reentrant in (False, True):
        x = spread(torch.ones(9, 9, requires_grad=True), Shard(1))
        y = checkpoint(kt.dropout, x, use_reentrant=use_reentrant)
        y.backward(torch.ones_like(y))
        assert torch.equal(x.grad.full_tensor(), y.full_tensor())


def check_a_rank_outside_the_mesh_has_nothing_to_do():
    mesh = DeviceMesh("cpu", range(1, dist.get_world_size()))
    whole, other, number = randn(5, 9), randn(5, 9), randn(())
    for function in (
        lambda x: kt.dropout_add(x, number, 0.5, seed=1),
        lambda x: kt.dropout_linear(x, other, p=0.5, seed=1),
        lambda x: kt.masked_softmax(x, lengths=3),
        lambda x: kt.attention(x, other, other, causal=True, dropout_p=0.5, seed=1),
    ):
        x = distribute_tensor(whole.detach(), mesh, [Shard(0)], src_data_rank=None).requires_grad_()
        y, expected = function(x), function(whole)
        y.backward(y.detach())
        if dist.get_rank() == 0:
            assert (y.shape, x.grad.shape) == (expected.shape, x.shape)
            assert y.to_local().numel() == 0
        else:
            assert_close(y.full_tensor(), expected)
            assert_close(x.grad.full_tensor(), *torch.autograd.grad(expected, whole, expected))


def check_what_cannot_be_served_is_refused_before_any_draw():
    whole, ranks = torch.ones(24, 24, 24), dist.get_world_size()
    rows, middle, columns = (spread(whole, Shard(axis)) for axis in range(3))
    strided = DTensor.from_local(torch.ones(4, 4), line(), [_StridedShard(0, split_factor=2)])
    partial = DTensor.from_local(whole, line(), [Partial()])
    q, k = spread(torch.ones(2 * ranks + 2, 2, 2), Shard(0)), spread(torch.ones(ranks + 1, 2, 2), Shard(0))
    miscut = DTensor.from_local(whole[:1], line(), [Shard(0)], shape=whole.shape, stride=whole.stride())
    twice, once = spread(whole, Shard(0), Shard(0)), spread(whole, R, Shard(0))
    state = torch.get_rng_state()
    for message, call in {
        "not boxes": lambda: kt.dropout(strided),
        "supplies its own": lambda: kt.dropout(rows, seed=1, shard=kt.Shard(whole.shape, (0, 0, 0))),
        "in place": lambda: kt.dropout(partial, inplace=True),
        "do not meet": lambda: kt.dropout_add(rows, columns, 0.5),
        "on mesh axis 0 first": lambda: kt.dropout_add(twice, once, 0.5),
        "as torch.chunk does": lambda: kt.dropout(miscut),
        r"the data has \(24, 24, 24\)": lambda: kt.apply_mask(
            rows, kt.keep_mask((5, 1, 1), 0.5, seed=1), 0.5
        ),
        "one mesh": lambda: kt.dropout_add(rows, spread(whole, R, R), 0.5),
        "softmax's own axis": lambda: kt.masked_softmax(columns),
        "split the keys": lambda: kt.attention(middle, middle, middle, dropout_p=0.5),
        "split the last axis": lambda: kt.attention(columns, columns, columns, dropout_p=0.5),
        "a rank lacks": lambda: kt.attention(q, k, k, dropout_p=0.5),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="residual is a DTensor, but input is a plain tensor"):
        kt.dropout_add(whole, rows, 0.5)
    assert torch.equal(torch.get_rng_state(), state)


def compiled_calls_agree():
    def function(x):
        y = kt.attention(x, x, x, causal=True, dropout_p=0.3, seed=1)
        y = kt.apply_mask(y, kt.dropout(x, 0.3, seed=3, return_mask=True)[1], 0.3)
        return kt.masked_softmax(kt.dropout_add(y, x, 0.3, seed=2)), kt.dropout(x)

    x = randn(2, 3, 5, 4)
    pieces = spread(x, Shard(1))
    torch.manual_seed(0)
    expected = function(x)
    torch.manual_seed(dist.get_rank())
    actual = [y.full_tensor() for y in torch.compile(function, fullgraph=True, backend="aot_eager")(pieces)]
    assert_close(actual, expected)
    (gradient,) = torch.autograd.grad((actual[0] * actual[1]).sum(), pieces)
    assert_close(gradient.full_tensor(), torch.autograd.grad((expected[0] * expected[1]).sum(), x)[0])
