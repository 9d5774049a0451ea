"""Attention's forward mode, which holds the scores of one block of queries."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import keepbit.torch as kt
from keepbit._formulas import blocks
from keepbit._operators import attention as definitions
from tests.cases import tangents as cases
from tests.cases.tensors import to_array, to_tensors


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_QUERIES", 8)
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 2000)


def check(arguments, tangents):
    tensors = to_tensors(arguments)
    moving = {name: tensors[name].clone() for name in tangents}
    _, found = jvp(lambda moved: kt.attention(**tensors | moved), (moving,), (to_tensors(tangents),))
    found = tuple(map(to_array, found)) if isinstance(found, tuple) else to_array(found)
    cases.check_tangents(found, arguments, tangents)


@pytest.mark.parametrize("case", cases.ALL, ids=str)
def test_every_tangent_at_once(case):
    check(arguments := case.arguments(), cases.tangents_for(arguments))


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
def test_one_tangent_alone(name):
    check(arguments := cases.EVERY_OPTION[0].arguments(), cases.tangents_for(arguments, [name]))


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def attend(q, seed=3):
    return kt.attention(q, q.sin(), q.cos(), causal=True, softcap=3.0, dropout_p=0.25, seed=seed)


def test_the_formula_sees_one_block_and_no_tape_keeps_any(monkeypatch):
    seen, saved, softmax = [], [], definitions._softmax

    def noting(xp, options, *arrays, **masks):
        seen.append(options.scores[-2])
        return softmax(xp, options, *arrays, **masks)

    monkeypatch.setattr(definitions, "_softmax", noting)
    q = randn(40, 2).requires_grad_()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t)
    with forward_ad.dual_level(), hooks:
        assert forward_ad.unpack_dual(attend(forward_ad.make_dual(q, q.exp()))).tangent.requires_grad
    assert seen == [8] * 5
    assert max(saved) == q.numel()


def test_the_jacobian_is_backwards():
    q = randn(2, 11, 2)
    assert_close(jacfwd(attend)(q), jacrev(attend)(q))


def test_a_seed_for_each_example():
    q, seeds = randn(11, 2), torch.tensor([1, 2])

    def tangent(seed):
        return jvp(lambda q: attend(q, seed), (q,), (q.exp(),))[1]

    assert_close(vmap(tangent)(seeds), torch.stack([tangent(1), tangent(2)]))


def test_a_drawn_seed_gives_the_tangent_the_outputs_mask():
    q, v = randn(2, 19, 4), randn(2, 19, 3)
    assert_close(*jvp(lambda v: kt.attention(q, q, v, dropout_p=0.5), (v,), (v,)))  # it is linear in v


def test_packed_sequences():
    def packed(q):
        return kt.varlen_attn(q, q, q, torch.tensor([0, 4, 15]), None, 11, 11, dropout_p=0.2, seed=1)

    q = randn(17, 1, 2)
    assert_close(jacfwd(packed)(q), jacrev(packed)(q))


def test_one_graph_serves_every_length():
    def tangent(q):
        return jvp(attend, (q,), (q.exp(),))[1]

    compiled = torch.compile(tangent, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(compiled(randn(11, 4)), tangent(randn(11, 4)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(randn(30, 4)), tangent(randn(30, 4)))


def test_its_products_are_counted():
    q = randn(10, 4)
    with FlopCounterMode(display=False) as counter:
        jvp(attend, (q,), (q,))
    assert counter.get_total_flops() == 7 * 2 * 10 * 10 * 4
