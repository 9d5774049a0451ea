import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import keepbit.torch as kb
from tests.models import families
from tests.models.families import build
from tests.models.observing import masks_drawn


class Mixed(nn.Module):
    """Dropout that `patch` reaches, dropout that it does not, and some that is keepbit's already."""

    def __init__(self):
        super().__init__()
        self.dropout, self.unused, self.off = nn.Dropout(0.1), nn.Dropout(), nn.Dropout(0.0)
        self.lstm, self.alpha = nn.LSTM(4, 4, num_layers=3, dropout=0.2), nn.AlphaDropout(0.3)
        self.own = kb.Dropout(0.4)

    def forward(self, x):
        x = self.off(self.dropout(self.dropout(x)))
        x = self.own(self.alpha(self.lstm(x)[0]))
        x = kb.dropout_add(x, x, 0.5, self.training)
        return x * torch.empty_like(x).bernoulli_(0.4)


def test_every_site_is_listed_in_order():
    model, x = kb.patch(Mixed()), torch.ones(3, 4)
    sites = kb.coverage(model, x)
    assert isinstance(sites, list) and all(isinstance(site, kb.Site) for site in sites)
    assert [site[:4] for site in sites] == [
        ("dropout", "dropout", 0.1, "keepbit"),
        ("dropout", "dropout", 0.1, "keepbit"),
        ("lstm", "lstm", 0.2, "torch"),
        ("lstm", "lstm", 0.2, "torch"),
        ("alpha", "alpha_dropout", 0.3, "torch"),
        ("own", "dropout", 0.4, "keepbit"),
        ("", "dropout_add", 0.5, "keepbit"),
        ("", "bernoulli_", 0.6, "torch"),
    ]
    assert all(bool(site.reason) == (site.served_by == "torch") for site in sites)
    assert masks_drawn(model, {"x": x}) == {"keepbit": 4, "torch": 4}


OFFSETS, EDGES = torch.tensor([0, 3]), torch.tensor([[0, 1], [1, 2]])
OWN_CALLS = {
    "dropout1d": lambda x, p: kb.dropout1d(x, p),
    "drop_path": lambda x, p: kb.drop_path(x, p),
    "dropout_linear": lambda x, p: kb.dropout_linear(x, x[0], p=p),
    "attention": lambda x, p: kb.attention(x, x, x, dropout_p=p),
    "scaled_dot_product_attention": lambda x, p: kb.scaled_dot_product_attention(x, x, x, dropout_p=p),
    "varlen_attn": lambda x, p: kb.varlen_attn(x, x, x, OFFSETS, None, 3, 3, dropout_p=p),
    "graph_attention": lambda x, p: kb.graph_attention(x[:2, :, 0], x, EDGES, dropout_p=p),
}


@pytest.mark.parametrize("op", OWN_CALLS)
def test_keepbits_own_calls_are_listed_once_by_name_and_attention_at_any_rate(op):
    class Twice(nn.Module):
        def forward(self, x):
            return OWN_CALLS[op](x, 0.25), OWN_CALLS[op](x, 0.0), F.dropout(x, 0.5)

    rates = [0.25, 0.0] if "att" in op else [0.25]
    sites = kb.coverage(kb.patch(Twice()), torch.ones(3, 2, 4))
    assert [site[1:4] for site in sites] == [
        *((op, p, "keepbit") for p in rates),
        ("dropout", 0.5, "keepbit"),
    ]


def test_it_prints_as_a_table():
    model = nn.Sequential(kb.patch(nn.Dropout(0.25)), nn.Dropout1d())
    assert str(kb.coverage(model, torch.ones(2, 3))).splitlines() == [
        "module  op         p     served by  reason",
        "0       dropout    0.25  keepbit",
        "1       dropout1d  0.5   torch      the model is not patched",
        "keepbit serves 1 of 2 sites; backward keeps 0 bytes",
    ]


def test_a_call_that_keepbit_hands_over_counts_as_pytorchs():
    [site] = kb.coverage(kb.patch(nn.Dropout()), torch.ones(3, device="meta"))
    assert site.served_by == "torch" and "no kernel" in site.reason


def test_a_models_own_drop_path_is_listed():
    model, batch = build(families.swin, drop_path_rate=0.25)
    left = [site for site in kb.coverage(kb.patch(model), **batch) if site.served_by == "torch"]
    assert left and all("drop_path" in site.module and site.p == 0.25 for site in left)


@pytest.mark.needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_stays_with_pytorch_and_is_listed():
    model = kb.patch(nn.Sequential(torch.jit.script(nn.Dropout(0.25)), nn.Dropout(0.5)))
    sites = kb.coverage(model, torch.ones(8))
    assert [(site.module, site.p, site.served_by) for site in sites] == [
        ("0", 0.25, "torch"),
        ("1", 0.5, "keepbit"),
    ]


def test_a_compiled_model_is_covered():
    model = torch.compile(kb.patch(nn.Sequential(nn.Dropout())), backend="eager")
    assert [site.served_by for site in kb.coverage(model, torch.ones(8))] == ["keepbit"]


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.norm, self.frozen = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, fail):
        self.calls = self.calls + random.random() + np.random.rand()
        self.register_buffer("cache", x)
        y = F.dropout(self.frozen(self.norm(x)), training=self.training)
        if fail:
            raise KeyError
        return y


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("fail", [False, True])
def test_mode_buffers_and_random_state_are_left_as_they_were(training, fail):
    def state():
        buffers = [(name, id(buffer), buffer.tolist()) for name, buffer in model.named_buffers()]
        generators = torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())
        return [module.training for module in model.modules()], buffers, generators

    model, x = kb.patch(Restless()).train(training), torch.randn(5, 4)
    model.frozen.eval()
    before = state()
    if fail:
        with pytest.raises(KeyError):
            kb.coverage(model, x, fail=True)
    else:
        assert len(kb.coverage(model, x, fail=False)) == 1
    assert state() == before


def test_a_lazy_norm_keeps_nothing_of_the_trial():
    norm = nn.LazyBatchNorm1d()
    kb.coverage(nn.Sequential(norm), torch.randn(8, 3) + 5)
    assert not norm.running_mean.any() and norm.num_batches_tracked == 0


def test_the_recurrent_operators_that_it_watches_for_exist():
    for operator in (torch.ops.aten._cudnn_rnn, torch.ops.aten.miopen_rnn):
        assert "dropout" in str(operator.default._schema)
