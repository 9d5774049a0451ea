"""What `patch` leaves to PyTorch on a GPU. CPU tensors pose as a GPU's, so whoever serves them can run."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter

import keepbit.torch as kb
from keepbit.torch._patching.routing import devices
from keepbit.torch._runtime import backend
from keepbit.torch._runtime.triton import availability
from tests.models import adapters
from tests.models.observing import masks_drawn, step

SMALL, LARGE = {"x": torch.ones(3, 16)}, {"x": torch.ones(4, 16)}
NO_TRITON = "Triton is not installed"


class EachKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop, self.channels = nn.Linear(16, 16), nn.Dropout(0.25), nn.Dropout1d(0.25)

    def forward(self, x):
        return self.channels(F.dropout(self.drop(self.linear(x)), 0.25, self.training))


MODELS = {"dropout": (EachKind, 3), "LoRA": (adapters.two_layers, 2)}
each_model = pytest.mark.parametrize(("make", "sites"), MODELS.values(), ids=MODELS)


@pytest.fixture(autouse=True)
def forget_answers():
    availability.device_obstacle.cache_clear()
    yield
    availability.device_obstacle.cache_clear()


@pytest.fixture(params=["", NO_TRITON], ids=["with Triton", "without"])
def obstacle(request, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(devices, "is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(devices, "FEWEST_ELEMENTS", LARGE["x"].numel())
    monkeypatch.setattr(availability, "triton_obstacle", lambda: request.param)
    return request.param


@each_model
def test_keepbit_serves_only_large_tensors_where_triton_works(obstacle, make, sites):
    stock = make()
    model = kb.patch(copy.deepcopy(stock))
    for batch, reason in [(SMALL, obstacle or "does not repay a launch"), (LARGE, obstacle)]:
        who, found = "torch" if reason else "keepbit", kb.coverage(model, **batch)
        assert masks_drawn(model, batch) == {who: sites}
        assert [(site.served_by, reason in site.reason) for site in found] == [(who, True)] * sites
        if reason:
            torch.testing.assert_close(step(model, batch), step(stock, batch), rtol=0, atol=0)


@each_model
def test_the_choice_breaks_no_graph(obstacle, make, sites):
    served = []

    def note(graph, inputs):
        served.append("keepbit" in graph.code)
        return graph

    model = torch.compile(kb.patch(make()), backend=note, fullgraph=True, dynamic=False)
    model(**SMALL), model(**LARGE)
    assert served == [False, not obstacle]


def test_a_dynamic_size_adds_no_graph(obstacle):
    counter = CompileCounter()
    model = torch.compile(kb.patch(EachKind()), backend=counter, fullgraph=True, dynamic=True)
    model(**SMALL), model(**LARGE)
    assert counter.frame_count == 1


def test_mc_dropout_repeats_with_a_seed_and_samples_without(obstacle):
    model = EachKind().eval()

    def samples(seed):
        with kb.mc_dropout(model, seed=seed):
            return torch.stack([model(**SMALL), model(**SMALL)])

    state = torch.get_rng_state()
    first = samples(1)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first, samples(1))
    for one, other in [first, (first, samples(2)), samples(None)]:
        assert not torch.equal(one, other)
    with kb.mc_dropout(model, seed=1):
        assert {site.served_by for site in kb.coverage(model, **SMALL)} == {
            "torch" if obstacle else "keepbit"
        }


def fake_triton(version="3.6.0", failure=None):
    def target():
        if failure:
            raise failure

    knobs = SimpleNamespace(runtime=SimpleNamespace(interpret=False))
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=target))
    return SimpleNamespace(
        __version__=version, __spec__=None, knobs=knobs, runtime=SimpleNamespace(driver=driver)
    )


@pytest.mark.parametrize(
    ("platform", "triton", "advice"),
    [
        ("linux", None, r"pip install .\.\[gpu\]"),
        ("win32", None, "use Linux or WSL"),
        ("linux", fake_triton("3.5.1"), "install 3.6 or later"),
        ("linux", fake_triton(failure=RuntimeError("Failed to find C compiler")), "install gcc or clang"),
        ("linux", fake_triton(failure=OSError("Python.h")), "Python.h.*python3-dev"),
    ],
    ids=["no Triton", "Windows", "old Triton", "no compiler", "no headers"],
)
def test_a_direct_call_gets_advice_for_its_system(monkeypatch, platform, triton, advice):
    monkeypatch.setattr(availability, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setitem(sys.modules, "triton", triton)
    backend.formulas.warn_once.cache_clear()
    with pytest.warns(UserWarning, match=f"slower: .*{advice}"):
        assert backend.backend_for.__wrapped__(torch.device("cuda", 0)) is backend._bind_formulas


@pytest.mark.parametrize(("capability", "is_served"), [((7, 5), False), ((8, 0), True)])
def test_a_gpu_that_triton_does_not_support_stays_with_pytorch(monkeypatch, capability, is_served):
    monkeypatch.setitem(sys.modules, "triton", fake_triton("3.10.0"))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert (availability.device_obstacle(torch.device("cuda", 0)) == "") == is_served


def test_attention_off_the_cpu_stays_with_pytorch():
    model = kb.patch(nn.MultiheadAttention(16, 2, dropout=0.25, device="meta"))
    x = torch.ones(5, 16, device="meta")
    (site,) = kb.coverage(model, x, x, x, need_weights=False)
    assert (site.served_by, site.reason) == ("torch", "attention on meta stays with PyTorch's fused kernels")
