"""What only a real device shows: graphs, streams, waiting for the host, and very large tensors."""

import pytest
import torch
import torch.nn.functional as F

import keepbit.torch as kb
from keepbit import Shard
from tests.gpu.device import needs_cuda

pytestmark = needs_cuda

P = 0.25
OPERATORS = {
    "dropout": lambda x: kb.dropout(x, P),
    "dropout2d": lambda x: kb.dropout2d(x, P),
    "permuted": lambda x: kb.dropout(x.mT, P).mT,
    "dropout_add": lambda x: kb.dropout_add(x, x, P, bias=x[0, 0, 0]),
    "softmax": lambda x: kb.dropout(kb.masked_softmax(x, x > -1, causal=True), P),
    "lengths": lambda x: kb.dropout(kb.masked_softmax(x, lengths=(x[:, 0, 0] > 0).sum(-1)), P),
    "apply_mask": lambda x: kb.dropout(kb.apply_mask(x, x > 0, P), P),
    "dropout_linear": lambda x: kb.dropout_linear(x, x[0, 0], p=P),
    "attention": lambda x: kb.attention(x, x, x, causal=True, dropout_p=P),
    "attention in bfloat16": lambda x: kb.attention(*[x.bfloat16()] * 3, dropout_p=P).float(),
}
every_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)


def data(device="cuda"):
    return torch.randn(8, 16, 64, 64, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()


def both_ways(operator, x):
    y = operator(x)
    return y.detach(), *torch.autograd.grad(y, x, x.detach())


@every_operator
def test_each_replay_of_a_graph_draws_a_new_mask_and_backward_uses_it(operator):
    x, side = data(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        both_ways(operator, x)  # compiles
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = both_ways(operator, x)

    torch.cuda.manual_seed(1)
    replays = []
    for _ in range(2):
        graph.replay()
        replays.append([tensor.clone() for tensor in captured])
    assert not torch.equal(replays[0][0], replays[1][0])
    torch.cuda.manual_seed(1)
    torch.testing.assert_close(replays, [list(both_ways(operator, x)) for _ in range(2)])


@every_operator
def test_no_call_waits_for_the_host(operator):
    x = data()
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, gradient = both_ways(operator, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert gradient.isfinite().all()


def test_kernels_run_on_the_current_stream():
    x, busy = torch.zeros(2**20, device="cuda"), torch.ones(4096, 4096, device="cuda")
    expected = kb.dropout(x + 1, P, seed=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):  # on another stream, the kernel would start meanwhile and read the zeros
            busy @ busy
        y = kb.dropout(x.add_(1), P, seed=1)
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@every_operator
def test_kernels_run_on_the_tensors_device(operator):
    results = []
    for device in ("cuda:0", "cuda:1"):
        torch.manual_seed(1)
        results.append(both_ways(operator, data(device)))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(*results, check_device=False)


def test_the_mask_of_a_large_grid_equals_the_cpus():
    on_cuda, on_cpu = (kb.keep_mask((2**26 + 3,), 0.1, seed=7, device=device) for device in ("cuda", "cpu"))
    assert torch.equal(on_cuda.bits.cpu(), on_cpu.bits)


def test_more_than_2_to_the_31_elements():
    count, tail = 2**31 + 4099, 10_000
    if torch.cuda.mem_get_info()[0] < 3 * count:
        pytest.skip("needs 6.5 GB of free device memory")
    x = torch.ones(count, dtype=torch.bfloat16, device="cuda")
    kb.dropout(x, P, inplace=True, seed=7)
    expected = kb.dropout(torch.ones(tail, dtype=x.dtype), P, seed=7, shard=Shard((count,), (count - tail,)))
    assert torch.equal(x[-tail:].cpu(), expected)


def attention_step(function, tensors, **options):
    *inputs, dy = (each.detach().requires_grad_() for each in tensors)
    out = function(*inputs, **options)
    return out.detach(), *torch.autograd.grad(out, inputs, dy)


def heads(size, dtype):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(4, 2, 8, 1024, size, generator=generator).to("cuda", dtype).unbind()


@pytest.mark.parametrize("size", [64, 128])
def test_attention_gives_the_same_bits_at_each_run(size):
    # A race between the stages of a pipelined loop would show here, and never in the interpreter.
    tensors = heads(size, torch.bfloat16)
    first, *later = (
        attention_step(kb.attention, tensors, causal=True, dropout_p=P, seed=1) for _ in range(9)
    )
    torch.testing.assert_close(later, [first] * 8, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "dtype"), [(64, torch.bfloat16), (128, torch.bfloat16), (256, torch.float16)]
)
def test_long_attention_errs_at_most_twice_as_much_as_pytorchs(size, dtype):
    tensors = heads(size, dtype)
    exact, theirs = (
        attention_step(F.scaled_dot_product_attention, given, is_causal=True)
        for given in ([each.double() for each in tensors], tensors)
    )
    for own, other, wanted in zip(
        attention_step(kb.attention, tensors, causal=True), theirs, exact, strict=True
    ):
        assert (own - wanted).norm() <= 2 * (other - wanted).norm()


@pytest.mark.parametrize("size", [64, 128])
def test_long_attention_drops_as_the_formulas_do(size):
    tensors, options = heads(size, torch.bfloat16), {"causal": True, "dropout_p": P, "seed": 1}
    exact = attention_step(kb.attention, [each.double() for each in tensors], **options)
    for own, wanted in zip(attention_step(kb.attention, tensors, **options), exact, strict=True):
        assert (own - wanted).norm() <= torch.finfo(torch.bfloat16).eps * wanted.norm()


def test_a_patched_model_leaves_only_small_tensors_to_pytorch():
    model = kb.patch(torch.nn.Sequential(torch.nn.Dropout(P)))
    sites = [kb.coverage(model, torch.ones(count, device="cuda"))[0] for count in (2**22 - 1, 2**22)]
    assert [site.served_by for site in sites] == ["torch", "keepbit"]
