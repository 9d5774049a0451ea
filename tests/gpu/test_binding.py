"""Launches that are planned once, and then run on other tensors."""

import gc
import weakref

import pytest
import torch

import keepbit.torch as kb
from keepbit._contract.dropout import DropoutOptions, check_mask_box
from keepbit._operators.dropout import DROPOUT
from keepbit.torch._runtime.triton.kernels import _bind_to
from tests.gpu.device import DEVICE, cpu_tensors_go_to, needs_simulator

pytestmark = pytest.mark.compiles

CALLS = {
    "dropout_add": lambda x, y, seed: kb.dropout_add(x, y, 0.3, seed=seed),
    "scratch": lambda x, y, seed: kb.dropout(y.mT, 0.3, seed=seed),
    "attention": lambda x, y, seed: kb.attention(x, y, y, dropout_p=0.3, seed=seed),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_later_calls_bring_their_own_tensors_alignment_and_kind_of_seed(call):
    data = torch.randn(400, generator=torch.Generator().manual_seed(0))

    def results(device):
        def at(offset):
            return on_device[offset : offset + 96].view(3, 32)

        on_device = data.to(device)
        first = at(0)
        yield call(first, first, 1)
        for offset, seed in [(96, -2), (101, 3), (192, torch.tensor(4)), (96, torch.tensor(5))]:
            yield call(at(offset), at(offset + 96), seed)

    actual = list(results(DEVICE))
    with cpu_tensors_go_to(""):
        torch.testing.assert_close(actual, list(results("cpu")), check_device=False)


@pytest.mark.interpreted
def test_a_launcher_keeps_no_tensor_of_its_first_call():
    x = torch.ones(13, 7, device=DEVICE)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, kb.dropout(x.mT, 0.3))]
    del x
    gc.collect()
    assert [storage() for storage in storages] == [None, None]


@needs_simulator
@pytest.mark.quick("sm_90")
def test_a_prepared_launch_gives_the_driver_what_tritons_own_entry_does(simulator, launches, monkeypatch):
    """Dropout on permuted data has two launches, scratch, a seed, and tensors inside tuples."""
    options, data = DropoutOptions(check_mask_box((5, 32), (), None), 0.1), torch.empty(1000)
    scratch = torch.empty(20, dtype=torch.uint8)
    monkeypatch.setattr(torch.Tensor, "new_empty_strided", lambda *_, dtype: scratch)

    def arrays(at):
        return {"x": data[at : at + 160].view(32, 5).T, "out": data[at + 160 : at + 320].view(32, 5).T}

    prepared, took_the_entry = _bind_to(DROPOUT, options, arrays(0)), []
    calls = [(0, 1), (320, 2**64 - 1), (1, 3), (321, 4), (0, torch.tensor(5)), (320, torch.tensor(6)), (0, 7)]
    for offset, seed in calls:
        del launches[:], simulator.launches[:]
        prepared(seed, *arrays(offset).values())
        took_the_entry.append(bool(launches))
        _bind_to(DROPOUT, options, arrays(offset))(seed, *arrays(offset).values())
        assert len(simulator.launches) == 4 and simulator.launches[:2] == simulator.launches[2:]
    assert took_the_entry == [True, False, True, False, True, False, False]
