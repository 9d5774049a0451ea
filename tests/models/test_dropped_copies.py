"""Under `patch`, backward keeps no dropped copy beside its original, and the gradients stay the same."""

import copy
import gc
import threading
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import keepbit.torch as kb
from keepbit.torch._patching.memory import dropped_copies
from keepbit.torch._patching.memory.checksums import checksum
from tests.models import families
from tests.models.observing import assert_same_step, step

SHAPE = (4, 8, 32, 32)
BYTES = 4 * 4 * 8 * 32 * 32
BITS = BYTES // 32


class Block(nn.Module):
    """`use(drop(produce(x)), weight)`. Once `is_watched`, it notes the dropped copy's memory."""

    is_watched = False

    def __init__(self, use=F.linear, produce=torch.relu, drop=None):
        super().__init__()
        self.use, self.produce, self.drop = use, produce, drop or nn.Dropout(0.25)
        self.weight = nn.Parameter(torch.randn(32, 32, generator=torch.Generator().manual_seed(0)))

    def forward(self, x):
        dropped = self.drop(self.produce(x))
        if self.is_watched:
            self.copy = weakref.ref(dropped.untyped_storage())
        return self.use(dropped, self.weight)


def data():
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(1), requires_grad=True)


def keeping_copies():
    return mock.patch.object(dropped_copies, "FEWEST_ELEMENTS", 2**62)


def plain_step(model, x):
    return torch.autograd.grad(model(x).float().square().sum(), (x, model.weight))


def assert_same_gradients(model, step=plain_step):
    """To the bit, beside the same masks with every copy kept."""
    results = []
    for context in (nullcontext(), keeping_copies()):
        torch.manual_seed(2)
        with context:
            results.append(step(kb.patch(model), data()))
    assert all(gradient.any() for gradient in results[0])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def keeps_copy(model, x):
    model.is_watched = True
    y = model(x)
    assert y.requires_grad
    return model.copy() is not None


def bytes_freed(model):
    model = kb.patch(model)
    with keeping_copies():
        kept = kb.coverage(model, data()).saved_bytes
    return kept - kb.coverage(model, data()).saved_bytes


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, w):
        ctx.save_for_backward(h, w)
        return h @ w

    @staticmethod
    def backward(ctx, dy):
        h, w = ctx.saved_tensors
        return dy @ w.T, h.flatten(0, -2).T @ dy.flatten(0, -2)


class Flat(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h: h.view(-1, 32))
    backward = staticmethod(lambda ctx, dy: dy.view(SHAPE))


USES = {
    "linear": (F.linear, BYTES),
    "convolution": (lambda h, w: F.conv2d(h, w.view(2, 8, 8, 8)), BYTES),
    "matmul": (lambda h, w: h @ w.expand(SHAPE), BYTES),
    "bmm": (lambda h, w: torch.bmm(h.flatten(0, 1).mT, w.expand(32, 32, 32)), BYTES),
    "einsum that copies": (lambda h, w: torch.einsum("bhqk,qd->bhkd", h, w), BYTES),
    "transposed and copied": (lambda h, w: F.linear(h.transpose(-1, 1).reshape(-1, 32), w), BYTES),
    "in another memory order": (lambda h, w: h.mT.contiguous() * w, BYTES),
    "a slice": (lambda h, w: F.linear(h[1:, 2, 3], w), BYTES),
    "chunks": (lambda h, w: sum(F.linear(part, w) for part in h.chunk(2)), BYTES),
    "a function's view": (lambda h, w: F.linear(Flat.apply(h), w), BYTES),
    "twice": (lambda h, w: F.linear(h, w) + h @ w, BYTES),
    "a narrowing cast": (lambda h, w: F.linear(h.bfloat16(), w.bfloat16()), BYTES // 2),
    "a view and a widening cast": (
        lambda h, w: F.linear(h.view(-1, 32).t().double().t(), w.double()),
        2 * BYTES,
    ),
    "autocast": (torch.autocast("cpu")(lambda h, w: F.linear(h, w)), BYTES // 2),
    "a layer norm": (lambda h, w: F.layer_norm(h, (32, 32), w), BYTES),
    "an autograd function": (Product.apply, BYTES),
    "keepbit's attention": (lambda h, w: kb.attention(h, h, h) @ w, BYTES),
}


@pytest.mark.parametrize("use", USES)
def test_the_copy_is_freed_whatever_uses_it(use):
    function, size = USES[use]
    assert bytes_freed(Block(function)) == size
    assert_same_gradients(Block(function))


@pytest.mark.parametrize(
    "produce",
    [
        torch.tanh,
        lambda x: x.softmax(-1),
        lambda x: (x * 2).relu_().mT,
        lambda x: x.relu().contiguous(memory_format=torch.channels_last).sigmoid(),
        lambda x: kb.masked_softmax(x, causal=True),
    ],
)
@pytest.mark.parametrize(
    "drop",
    [nn.Dropout2d(0.25), kb.Dropout(0.25, shared_axes=1), lambda x: F.dropout(x, 0.25), kb.dropout],
)
def test_the_copy_is_freed_whatever_makes_it(produce, drop):
    model = kb.patch(Block(produce=produce, drop=copy.deepcopy(drop)))
    assert not keeps_copy(model, data())
    assert_same_gradients(model)


class Written(Block):
    """`body(x, drop, linear)` is its `forward`."""

    def forward(self, x):
        return self.use(x, self.drop, lambda h: F.linear(h, self.weight))


@dataclass
class Boxed:
    y: torch.Tensor


@pytest.mark.parametrize(
    "body",
    [
        lambda x, drop, linear: linear(h := x * 2) + drop(linear(drop(h))),
        lambda x, drop, linear: drop(linear(drop(h := x * 2))) + linear(h),
    ],
)
def test_a_copy_stays_if_only_another_branch_keeps_the_original(body):
    """That branch's backward may never run, and then PyTorch allows a write to the original."""
    assert bytes_freed(Written(body)) == 0


@pytest.mark.parametrize("order", [1, -1])
def test_what_a_side_output_saved_may_be_written_to(order):
    def body(x, drop, linear):
        main = linear(drop(h := x * 2))
        return (main, drop(main + linear(h)))[::order], h

    def step(model, x):
        outputs, h = model(x)
        h.add_(1)
        return torch.autograd.grad(outputs[::order][0].sum(), (x, model.weight))

    assert_same_gradients(Written(body), step)


def test_a_loop_that_keeps_its_states_does_the_same_work_at_each_step():
    def checks(steps):
        cell, states = (
            kb.patch(Written(lambda x, drop, linear: (y := drop(x.relu()), linear(y)))),
            [(0, data())],
        )
        with mock.patch.object(dropped_copies._Original, "is_settled", return_value=False) as is_settled:
            for _ in range(steps):
                states.append(cell(states[-1][1]))
        return is_settled.call_count

    _, first, second, third = map(checks, (20, 20, 30, 40))
    assert third - second == second - first > 0


def test_many_copies_that_are_used_late_are_all_freed():
    def body(x, drop, linear):
        return sum(map(linear, [drop(x.relu()) for _ in range(20)]))

    assert bytes_freed(Written(body)) == 20 * BYTES


def test_a_dataclass_of_results_is_searched():
    assert bytes_freed(Block(lambda h, w: Boxed(F.linear(h, w)))) == BYTES


def _adds_to_attention(x, drop, linear):
    out = F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
    return out.add_(drop(linear(drop(out))))


def _adds_to_what_a_dead_branch_keeps(x, drop, linear):
    h = x * 2
    drop(linear(h.detach()))
    return h.add_(drop(linear(drop(h))))


def _returns_a_stale_view(x, drop, linear):
    y = linear(drop(x.relu()))
    half, _ = y.chunk(2, -1)
    return y.mul_(2), half


@pytest.mark.parametrize(
    "body", [_adds_to_attention, _adds_to_what_a_dead_branch_keeps, _returns_a_stale_view]
)
def test_a_write_that_pytorch_allows_is_still_allowed(body):
    def step(model, x):
        kb.coverage(model, x)
        y = model(x)
        return torch.autograd.grad((y[0] if isinstance(y, tuple) else y).sum(), (x, model.weight))

    assert_same_gradients(Written(body), step)


def test_a_residual_may_be_written_to_after_a_compiled_call():
    torch.compiler.reset()
    x, weight = data() * 1, torch.eye(32, requires_grad=True)
    x += torch.compile(lambda x: kb.dropout_add((x * 2).relu(), x, 0.2) @ weight, backend="aot_eager")(x)
    assert torch.autograd.grad(x.sum(), weight)[0].any()


def test_copies_are_freed_during_the_pass_and_not_only_at_its_end():
    alive = []

    class Deep(Block):
        def forward(self, x):
            copies = []
            for _ in range(5):
                x = F.dropout(x.relu(), 0.1)
                copies.append(weakref.ref(x.untyped_storage()))
                x = F.linear(x, self.weight)
                alive.append(sum(each() is not None for each in copies))
            return x

    kb.patch(Deep())(data())
    assert alive == [1] * 5


@pytest.mark.parametrize(
    ("model", "x"), [(Block(produce=F.gelu), data()), (Block(), data()[:1]), (Block(), data().detach())]
)
def test_the_copy_stays_where_it_is_small_or_backward_keeps_no_original(model, x):
    assert keeps_copy(kb.patch(model), x)


def _writing(write):
    def use(h, w):
        write(h)
        return F.linear(h, w)

    return use


@pytest.mark.parametrize(
    "write",
    [
        lambda h: h.add_(1),
        lambda h: h[0, 0].zero_(),
        lambda h: h.detach().mul_(2),
        lambda h: h.data[3, 7, 31, 31:].add_(1),
        lambda h: h.detach().numpy().put(5, 9),
        lambda h: setattr(h, "data", h.data.sign()),
        lambda h: setattr(h, "data", h.data[:2].clone().mT.repeat(2, 1, 1, 1)),
        lambda h: h.transpose_(2, 3),
    ],
)
def test_a_copy_that_was_written_to_is_kept(write):
    assert_same_gradients(Block(_writing(write)))


def test_a_write_after_the_copy_was_saved_raises_as_in_pytorch():
    y = kb.patch(Block(lambda h, w: F.linear(h, w) + h.add_(1)))(data())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


LATER_WRITES = {
    "in place": lambda h: h.detach().zero_(),
    "through .data": lambda h: h.data.mul_(2),
    "divided in NumPy": lambda h: np.divide(array := h.detach().numpy(), array.max(), out=array),
    "negated": lambda h: h.data.neg_(),
    "flipped": lambda h: h.data.copy_(h.data.flip(-1)),
    "a last bit": lambda h: h.data[3, :, 31, 31].copy_(h.data[3, :, 31, 31].nextafter(torch.tensor(9.0))),
    "freed": lambda h: h.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("write", LATER_WRITES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("drop", [nn.Dropout(0.25), nn.Dropout2d(0.25)])
def test_a_later_write_to_the_original_raises_and_one_to_a_clone_does_not(write, dtype, drop):
    originals = []
    model = Block(produce=lambda x: originals.append(x.sigmoid()) or originals[0], drop=copy.deepcopy(drop))
    loss = kb.patch(model).to(dtype)(data().to(dtype)).sum()
    expected = torch.autograd.grad(loss, model.weight, retain_graph=True)
    LATER_WRITES[write](originals[0].clone())
    assert torch.equal(*torch.autograd.grad(loss, model.weight, retain_graph=True), *expected)
    LATER_WRITES[write](originals[0])
    with pytest.raises(RuntimeError, match=r"a dropout's input.*write to a clone"):
        torch.autograd.grad(loss, model.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_to_the_last_element_of_an_odd_size_raises(dtype):
    model, seen = kb.patch(nn.Sequential(nn.Tanh(), nn.Dropout(1e-9), nn.Linear(181, 1))).to(dtype), []
    model[0].register_forward_hook(lambda module, x, y: seen.append(y))
    y = model(torch.ones(183, 181, dtype=dtype, requires_grad=True))
    seen[0].data[-1, -1] = 0.25
    with pytest.raises(RuntimeError, match="a dropout's input"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1, 31, 32, 33, 32 * 17 + 9])
def test_one_pass_makes_the_copy_and_its_checksum_sees_every_element(dtype, size):
    x = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(dtype)
    dropped, keep = kb.dropout(x, 0.3, seed=1, return_mask=True)
    padded, expected = torch.full((size + 32,), 7, dtype=dtype), checksum(dropped)
    assert checksum(x, keep.bits, 0.3, padded[:size]) == checksum(x, keep.bits, 0.3) == expected
    assert torch.equal(padded[:size], dropped) and (padded[size:] == 7).all()
    with_one_bit_flipped = dropped.repeat(size, 1)
    with_one_bit_flipped.view(torch.uint8)[:, :: dtype.itemsize].diagonal().bitwise_xor_(1)
    assert expected not in map(checksum, with_one_bit_flipped)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_changes_that_would_cancel_in_a_sum_change_the_checksum(dtype):
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    two_signs = x * torch.tensor([-1, -1] + [1] * 62)[:, None]
    changed = [x, two_signs, x[[1, 0, *range(2, 64)]], x.roll(4, 0), x.roll(1, 1)]
    assert len(set(map(checksum, changed))) == len(changed)


def test_a_tracer_of_backward_alone_sees_the_copy_being_made():
    model = kb.patch(Block())
    y = model(data())

    def backward(dy):
        return torch.autograd.grad(y, model.weight, dy, retain_graph=True)

    graph = make_fx(backward)(torch.ones(SHAPE))
    assert "apply_mask" in graph.code
    torch.testing.assert_close(graph(data().detach()), backward(data().detach()))


def _twice(model, x):
    loss = model(x).square().sum()
    return [
        each for _ in range(2) for each in torch.autograd.grad(loss, (x, model.weight), retain_graph=True)
    ]


def _second_order(model, x):
    first = torch.autograd.grad(model(x).square().sum(), (x, model.weight), create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), (x, model.weight))


def _checkpointed(reentrant):
    def step(model, x):
        model.zero_grad()
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
        return x.grad, model.weight.grad

    return step


def _with_hooks(model, x):
    """They round what is saved, which shows in the gradients."""
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved.bfloat16().to(saved.dtype), lambda saved: saved
    ):
        return plain_step(model, x)


def _functional(model, x):
    def loss(weight, x):
        return torch.func.functional_call(model, {"weight": weight}, x).square().sum()

    return torch.func.grad(loss, (0, 1))(model.weight.detach(), x.detach())


def _batched(model, x):
    y = model(x)
    return torch.autograd.grad(y, model.weight, torch.ones(2, *y.shape), is_grads_batched=True)


def _mapped(model, x):
    y = model(x)
    return torch.vmap(lambda dy: torch.autograd.grad(y, model.weight, dy))(torch.ones(2, *y.shape))


def _backward_in_another_thread(model, x):
    loss, found = model(x).square().sum(), []
    thread = threading.Thread(target=lambda: found.extend(torch.autograd.grad(loss, (x, model.weight))))
    thread.start()
    thread.join()
    assert found
    return found


def _traced(model, x):
    graph = make_fx(lambda x: plain_step(model, x))(x.detach().flip(0).requires_grad_())
    return graph(x)


def _compiled_autograd(model, x):
    model.zero_grad()
    loss = model(x).square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    return x.grad, model.weight.grad


def _in_anomaly_mode(model, x):
    with torch.autograd.set_detect_anomaly(True):
        return plain_step(model, x)


@pytest.mark.parametrize(
    "step",
    [
        *(_twice, _second_order, _checkpointed(True), _checkpointed(False), _with_hooks, _functional),
        *(_batched, _mapped, _backward_in_another_thread, _traced, _compiled_autograd, _in_anomaly_mode),
    ],
)
def test_whatever_trained_before_gives_the_same_gradients(step):
    assert_same_gradients(Block(), step)


def test_a_checkpoint_round_the_consumer_alone_is_not_run_early():
    runs = []

    def product(h, w):
        runs.append(1)
        return F.linear(h.sin(), w)

    model = Block(lambda h, w: checkpoint(product, h, w, use_reentrant=False))
    kb.patch(model)(data())
    assert len(runs) == 1
    assert_same_gradients(model)


@pytest.mark.parametrize("runs_backward", [False, True])
def test_nothing_outlives_the_graph(runs_backward):
    originals = []

    def produce(x):
        originals.append(weakref.ref((y := x.relu()).untyped_storage()))
        return y

    gc.disable()
    try:
        y = kb.patch(Block(produce=produce))(data())
        assert originals[0]() is not None
        if runs_backward:
            y.sum().backward()
        else:
            del y
        assert originals[0]() is None
    finally:
        gc.enable()


@families.each([families.bert_eager, families.deberta, families.t5, families.torch_transformer])
def test_real_models_keep_their_gradients_and_less_memory(family):
    model, batch = families.build(family)
    kept, expected = kb.coverage(kb.patch(model), **batch).saved_bytes, step(model, batch)
    with mock.patch.object(dropped_copies, "FEWEST_ELEMENTS", 1):
        assert kb.coverage(model, **batch).saved_bytes < kept
        assert_same_step(step(model, batch), expected, tolerance=0)


def test_coverage_counts_what_backward_keeps():
    assert kb.coverage(Block(), data()).saved_bytes == 3 * BYTES
    sites = kb.coverage(kb.patch(Block()), data())
    assert sites.saved_bytes == BYTES + BITS
    assert f"{BYTES + BITS:,} bytes" in repr(sites)
    boxed = kb.patch(Block(lambda h, w: SimpleNamespace(y=F.linear(h, w))))
    assert kb.coverage(boxed, data()).saved_bytes >= BYTES + BITS


def test_coverage_says_where_attention_holds_its_scores():
    (written_out,) = kb.coverage(kb.patch(Block(produce=lambda x: x.softmax(-1).double().float())), data())
    (other,) = kb.coverage(kb.patch(Block()), data())
    assert "holds its scores" in written_out.reason and written_out.served_by == "keepbit"
    assert other.reason == ""


def _saved_by_compiled(model, x):
    sizes = {}

    def pack(saved):
        sizes[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        y = model(x)
    sizes.pop(x.untyped_storage().data_ptr(), None)
    return y, sum(sizes.values())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.needs_compiler)])
@pytest.mark.parametrize("softmax", [lambda x: x.softmax(-1), kb.masked_softmax])
def test_the_compiler_keeps_no_copy_either(backend, softmax):
    torch.compiler.reset()
    model, x = kb.patch(Block(produce=lambda x: softmax(x @ x))), data()
    y, saved = _saved_by_compiled(torch.compile(model, backend=backend, fullgraph=True), x)
    assert saved < 1.1 * BYTES
    # The weight is invertible, so the output shows which mask forward had.
    dropped = y.detach().double() @ model.weight.detach().double().T.inverse()
    (gradient,) = torch.autograd.grad(y.sum(), model.weight)
    torch.testing.assert_close(gradient[0], dropped.sum((0, 1, 2)).float(), rtol=1e-3, atol=1e-3)
