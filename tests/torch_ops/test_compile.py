"""`torch.compile`. Most tests stop at AOTAutograd, since Inductor takes seconds a graph."""

import pytest
import torch
import torch._functorch.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import keepbit.torch as kt
from tests.torch_ops.calls import ONE_OF_EACH_OPERATOR, assert_same, each, saved_by, with_gradients

PARTITIONED = "aot_eager_decomp_partition"  # Inductor's partitioner, without its code
inductor = pytest.param("inductor", marks=pytest.mark.needs_compiler)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def _compile(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@each(quick=ONE_OF_EACH_OPERATOR)
def test_one_dynamic_graph_serves_every_size(call):
    compiled = _compile(call.bound(), dynamic=True)
    for n, stance in ((11, "default"), (17, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            actual = with_gradients(compiled, call.inputs(n))
        assert_close(actual, with_gradients(call.bound(), call.inputs(n)))


@pytest.mark.needs_compiler
def test_inductor_agrees_with_eager():
    def block(x, weight, seed):
        q = kt.dropout_linear(x, weight, p=0.2, seed=seed).unflatten(-1, (2, 4)).transpose(1, 2)
        y = kt.attention(q, q, q, causal=True, dropout_p=0.2, seed=2**64 - 1).transpose(1, 2).flatten(2)
        y = kt.dropout(y.mT, 0.2, seed=-(2**63), shared_axes=0).mT
        return kt.masked_softmax(kt.dropout_add(y, x, 0.2, seed=seed + 1), x > -1)

    compiled = _compile(block, "inductor", dynamic=True)
    torch.manual_seed(0)
    for length in (5, 9):
        inputs = torch.randn(3, length, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
        expected = with_gradients(lambda *inputs, seed=length: block(*inputs, seed), inputs)
        assert_close(with_gradients(lambda *inputs, seed=length: compiled(*inputs, seed), inputs), expected)


def _two_drawn_masks(x, v):
    q = torch.zeros_like(v)
    return kt.dropout(x), kt.dropout(x), kt.attention(q, q, v, dropout_p=0.5)


def _assert_backward_uses_the_drawn_masks(compiled):
    outputs = []
    for _ in range(2):
        x, v = torch.ones(256, requires_grad=True), torch.eye(16, requires_grad=True)
        first, second, weights = compiled(x, v)
        (first.sum() + 10 * second.sum() + weights.trace()).backward()
        assert_same(x.grad, first + 10 * second)
        assert_close(v.grad, weights.mT)
        outputs += [first, second, weights.flatten() * 16]
    assert len(torch.stack(outputs).unique(dim=0)) == 6


@pytest.mark.parametrize("backend", [PARTITIONED, inductor])
def test_every_call_and_run_draws_its_own_mask(backend):
    _assert_backward_uses_the_drawn_masks(_compile(_two_drawn_masks, backend))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_compiled_checkpoint_replays_the_masks(use_reentrant):
    def function(x, v):
        return checkpoint(_two_drawn_masks, x, v, use_reentrant=use_reentrant)

    _assert_backward_uses_the_drawn_masks(_compile(function, PARTITIONED))


@pytest.mark.parametrize(
    ("backend", "budget"),
    [(PARTITIONED, 0.0), (PARTITIONED, 0.3), pytest.param("inductor", 0.0, marks=inductor.marks)],
)
def test_gradients_are_right_under_a_memory_budget(backend, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        _assert_backward_uses_the_drawn_masks(_compile(_two_drawn_masks, backend))


def test_a_checkpoint_under_a_memory_budget():
    def function(x, v):
        return checkpoint(_two_drawn_masks, x, v, use_reentrant=False)

    with torch._functorch.config.patch(activation_memory_budget=0.0):
        _assert_backward_uses_the_drawn_masks(_compile(function, PARTITIONED))


def test_transforms_under_a_memory_budget_are_right_or_loud():
    x = torch.ones(2, 64, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        y = _compile(vmap(kt.dropout, randomness="different"), PARTITIONED)(x)
        assert not torch.equal(y[0], y[1])
        assert_same(torch.autograd.grad(y.sum(), x)[0], y)
        with pytest.warns(UserWarning, match="activation_memory_budget"):
            _compile(grad(lambda x: kt.dropout(x).sum()), PARTITIONED)(x)


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="needs PyTorch 2.13"
)
def test_gradients_are_right_under_a_region_s_memory_budget():
    def function(x, v):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return _two_drawn_masks(x, v)

    _assert_backward_uses_the_drawn_masks(_compile(function, PARTITIONED))


@pytest.mark.skipif(
    not hasattr(torch._functorch.config, "activation_memory_budget_require_full_coverage"),
    reason="needs PyTorch 2.15",
)
def test_gradients_are_right_under_the_budget_of_a_region_that_leaves_the_dropout_out():
    def function(x, v):
        results = _two_drawn_masks(x, v)
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return [result * 1.0 for result in results]

    with torch._functorch.config.patch(activation_memory_budget_require_full_coverage=False):
        _assert_backward_uses_the_drawn_masks(_compile(function, PARTITIONED))


@each("dropout_add", "attention")
def test_a_tensor_seed_compiles(call):
    compiled = _compile(lambda seed, *inputs: call.bound(seed)(*inputs))
    assert_same(compiled(torch.tensor(5), *call.inputs()), call.bound(5)(*call.inputs()))


@pytest.mark.needs_compiler
def test_inductor_s_seeds_have_more_than_32_bits():
    # Each of Inductor's draws is a function of one 32-bit seed of its own, so a single draw cannot do.
    from torch._inductor.utils import run_and_get_code

    _, (code,) = run_and_get_code(_compile(kt.draw_seed, "inductor"))
    assert code.count("randint64_cpu(") == 2


def test_a_changing_int_seed_does_not_compile_again():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = _compile(lambda x, seed: kt.dropout(x, 0.5, seed=seed), counter, dynamic=True)
    for seed in (2, 77, -5, 2**63 + 5):
        assert_same(compiled(torch.ones(99), seed), kt.dropout(torch.ones(99), 0.5, seed=seed))
    assert counter.frame_count == 1


def test_shards_and_masks_pass_in_and_out_of_a_graph():
    def function(x, given, start):
        y, keep = kt.dropout(x, 0.3, seed=1, shard=kt.Shard((40, x.shape[1]), (start, 0)), return_mask=True)
        return kt.apply_mask(y, given, 0.5), keep, kt.dropout(x, 0.3, seed=2, shard=outside)

    outside, compiled = kt.Shard((50, 50), (3, 4)), _compile(function, dynamic=True)
    for rows, start in ((5, 7), (6, 30)):
        arguments = torch.ones(rows, 9), kt.keep_mask((rows, 9), 0.5, seed=0), start
        (y, keep, z), (expected_y, expected_keep, expected_z) = compiled(*arguments), function(*arguments)
        assert_same((y, keep.to_bool(), z), (expected_y, expected_keep.to_bool(), expected_z))


def test_modules_follow_their_mode_and_probability():
    model = torch.nn.Sequential(kt.Dropout(0.5), kt.Dropout1d(0.5, inplace=True), kt.DropPath(0.5))
    compiled, x = _compile(model, dynamic=True), torch.ones(64, 8, 4, requires_grad=True)
    assert compiled(x).unique().tolist() == [0.0, 8.0]
    model[0].p = 1.0
    assert_same(with_gradients(compiled, (x,)), (torch.zeros_like(x), torch.zeros_like(x)))
    model.eval()
    assert_same(compiled(x), x)


def test_a_graph_saves_only_bits():
    x, weight = torch.ones(8, 64, requires_grad=True), torch.ones(4, 64, requires_grad=True)

    def function(x, weight):
        return kt.dropout(kt.dropout_linear(x, weight, p=0.1) + kt.dropout_linear(x, weight, p=0.1))

    compiled = _compile(function, PARTITIONED)
    compiled(x, weight)
    _, saved = saved_by(lambda: compiled(x, weight))
    given = {x.data_ptr(), weight.data_ptr()}
    assert sorted(tensor.nbytes for tensor in saved if tensor.data_ptr() not in given) == [4, 64, 64]


@each("dropout", "dropout_linear", "masked_softmax", "headless")
def test_transforms_inside_a_graph(call):
    def function(seeds, first, *others):
        def of_first(x, seed):
            return call.function(x, *others, seed=seed, training=True).sin().sum()

        gradients = vmap(grad(of_first), in_dims=(None, 0))(first, seeds)
        return gradients, jvp(lambda x: of_first(x, 3), (first,), (first.cos(),))

    arguments = torch.tensor([1, 2]), *call.inputs(requires_grad=False)
    assert_close(_compile(function)(*arguments), function(*arguments))


@each("dropout_add", "dropout_linear", "attention")
def test_autocast_and_inference_mode_around_a_graph(call):
    inputs, compiled = call.inputs(dtype=torch.float32), _compile(call.bound())

    def under_autocast(function):
        return torch.autocast("cpu")(function)

    assert_close(*(with_gradients(under_autocast(function), inputs) for function in (compiled, call.bound())))
    with torch.inference_mode():
        assert_same(compiled(*inputs), call.bound()(*inputs))


def test_a_wrong_argument_is_reported_from_a_graph():
    with pytest.raises(ValueError, match=r"p is 1\.5"):
        torch.compile(lambda x: kt.dropout(x, 1.5), backend="eager")(torch.ones(3))
