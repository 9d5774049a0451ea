"""What a user of Apple's or Intel's GPUs sees. `test_devices.py` runs these in a process of their own."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import keepbit.torch as kb
from keepbit.torch._runtime.formulas import kernels
from tests.formulas_backend import toy_device
from tests.formulas_backend.toy_device import TOY
from tests.gpu.device import cpu_tensors_go_to
from tests.operators.front_ends import saved_bytes

pytestmark = pytest.mark.filterwarnings("ignore:keepbit uses plain PyTorch operators")


def data(device, shape=(2, 2, 5, 8)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()


def counting(x, *shape, below=5):
    return (torch.arange(torch.Size(shape).numel(), device=x.device) * 3 % below).view(shape)


CALLS = {
    "dropout": lambda x: kb.dropout(x, 0.3, seed=1),
    "in place": lambda x: kb.dropout(x * 1, 0.3, inplace=True, seed=torch.tensor(-7)),
    "channels": lambda x: kb.dropout2d(x, 0.5, seed=3),
    "dropout_add": lambda x: kb.dropout_add(x, x, 0.3, bias=x[0, 0, 0], seed=2**64 - 1),
    "dropout_linear": lambda x: kb.dropout_linear(x, x[0, 0], p=0.3, seed=1),
    "drop_path": lambda x: kb.drop_path(x.flatten(0, 2), 0.5, seed=1),
    "softmax": lambda x: kb.masked_softmax(x, x > -0.5, causal="upper_left"),
    "attention": lambda x: kb.attention(x, x, x, causal=True, dropout_p=0.3, seed=1),
    "a packed where": lambda x: kb.attention(x, x, x, kb.BitMask.from_bool(x[..., :5] > 0)),
    "sdpa": lambda x: kb.scaled_dot_product_attention(x, x, x, dropout_p=0.3, seed=1),
    "choice": lambda x: kb.masked_log_prob(x, kb.masked_sample(x, x > 0, seed=1), x > 0),
    "segments": lambda x: kb.segment_softmax(x.flatten(), counting(x, 160)),
    "graphs": lambda x: kb.graph_attention(
        x.view(40, 4), x.view(5, 4, 8), counting(x, 2, 40), dropout_p=0.3, seed=1
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_and_two_derivatives_are_the_cpus_and_no_call_waits(name):
    def results(x):
        y = CALLS[name](x)
        (first,) = torch.autograd.grad((y * y).sum(), x, create_graph=True)
        return y, first, *torch.autograd.grad((first * x).sum(), x)

    toy_device.reads.clear()
    found = results(data(TOY))
    assert not toy_device.reads and {each.device for each in found} == {TOY}
    torch.testing.assert_close([each.cpu() for each in found], results(data("cpu")), atol=2e-4, rtol=1e-4)


def test_one_warning_says_that_it_is_slower():
    x = data(TOY)
    kernels.warn_once.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught, cpu_tensors_go_to(""):
        kb.masked_softmax(x).sum().backward()
        kb.attention(x, x, x)
    (warning,) = caught
    assert "slower: it has no kernels for the toy device" in str(warning.message)


def test_dropout_keeps_one_bit_an_element():
    x = data(TOY, (64, 64))
    assert saved_bytes(lambda: kb.dropout(x, 0.1, seed=1)) == x.numel() // 8


def test_a_drawn_seed_is_the_generators():
    x = data(TOY)
    torch.manual_seed(1)
    y, keep = kb.dropout(x, 0.5, return_mask=True)
    torch.manual_seed(1)
    assert keep == kb.keep_mask(x.shape, 0.5, seed=int(kb.draw_seed(device=TOY)))
    assert torch.equal(keep.to_bool().cpu(), y.cpu() != 0)


def test_attention_follows_the_devices_autocast():
    x = data(TOY)
    with torch.autocast("toy", torch.bfloat16):
        assert kb.attention(x, x, x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "count"), [("dropout", 1), ("dropout2d", 1), ("scaled_dot_product_attention", 3)]
)
def test_a_namesake_without_keywords_is_pytorchs(monkeypatch, name, count):
    monkeypatch.setattr(F, name, lambda *args, **kwargs: "PyTorch's")
    assert getattr(kb, name)(*[data(TOY)] * count) == "PyTorch's"


def test_patch_leaves_it_to_pytorch_and_coverage_says_who_served():
    model = kb.patch(nn.Sequential(nn.Dropout(0.5), kb.Dropout(0.5), kb.Dropout(0.5, shared_axes=0)))
    assert [site.served_by for site in kb.coverage(model, data(TOY))] == ["torch", "torch", "keepbit"]


def test_mc_dropout_seeds_keepbits_own_functions():
    class Residual(nn.Module):
        def forward(self, x):
            return kb.dropout_add(x, x, 0.5, self.training)

    def sample(model, device):
        with kb.mc_dropout(model, seed=1):
            return model(data(device)).cpu()

    assert torch.equal(sample(Residual().eval(), TOY), sample(Residual().eval(), "cpu"))


def test_a_graph_layer_with_dropout_trains():
    pyg = pytest.importorskip("keepbit.pyg")
    layer, x = pyg.TransformerConv(8, 4, heads=2, dropout=0.5).to(TOY), data(TOY, (5, 8))
    layer(x, counting(x, 2, 21)).square().sum().backward()
    assert layer.lin_key.weight.grad.cpu().abs().sum() > 0


def test_a_compiled_graph_has_keepbits_operators_only_for_its_keywords():
    graphs = []

    def both(x):
        return kb.dropout(x, 0.5, seed=1), kb.dropout(x, 0.5)

    compiled = torch.compile(both, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert torch.equal(compiled(data(TOY))[0].cpu(), both(data("cpu"))[0])
    assert sum("keepbit" in str(node.target) for node in graphs[0].graph.nodes) == 1
