"""Launches that are planned once, and then run on other tensors."""

import gc
import weakref

import pytest
import torch

import keepbit.torch as kb
from benchmarks._gpu_stub import on_a_stub_driver
from tests.gpu.device import DEVICE, INTERPRETED, cpu_tensors_go_to
from tests.gpu.stubbed import prepared_and_fresh_launches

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


def test_a_launcher_keeps_no_tensor_of_its_first_call():
    x = torch.ones(13, 7, device=DEVICE)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, kb.dropout(x.mT, 0.3))]
    del x
    gc.collect()
    assert [storage() for storage in storages] == [None, None]


@pytest.mark.skipif(not INTERPRETED, reason="on a device, the tests above take the real driver")
@pytest.mark.needs_compiler
def test_a_prepared_launch_gives_the_driver_what_tritons_own_entry_does():
    prepared, fresh, took_the_entry = zip(*on_a_stub_driver(prepared_and_fresh_launches), strict=True)
    assert [len(launches) for launches in prepared] == [2] * 7
    assert prepared == fresh
    assert took_the_entry == (True, False, True, False, True, False, False)
