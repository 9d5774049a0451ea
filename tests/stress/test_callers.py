"""Eight threads from the first call on, and a DataLoader's workers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keepbit
from tests.stress.children import run_in_child


def every_operator(module, x, seed):
    q = x[:, :100]
    results = (
        module.dropout(x, 0.1, seed=seed),
        module.masked_softmax(x, temperature=1 + seed),
        module.attention(q, q, q, dropout_p=0.1, seed=seed),
    )
    return [np.asarray(result).tobytes() for result in results]


def data():
    return np.random.default_rng(0).standard_normal((8, 1024, 64), np.float32)


def eight_threads(rounds):
    x, start = data(), threading.Barrier(8)
    keepbit.set_num_threads(3)

    def work(seed):
        start.wait()
        return {tuple(every_operator(keepbit, x, seed)) for _ in range(rounds)}

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(8)))
    assert results == [{tuple(every_operator(keepbit, x, seed))} for seed in range(8)]


def test_eight_threads():
    run_in_child(eight_threads, 3)


@pytest.mark.stress
def test_eight_threads_on_a_cold_cache(tmp_path):
    run_in_child(eight_threads, 50, KEEPBIT_CACHE_DIR=str(tmp_path))


def in_both_front_ends(seed):
    import torch

    import keepbit.torch

    x = data()
    return every_operator(keepbit, x, seed) + every_operator(keepbit.torch, torch.from_numpy(x), seed)


def load_with_workers(start_method):
    from torch.utils.data import DataLoader

    keepbit.set_num_threads(2)
    expected = [in_both_front_ends(seed) for seed in range(4)]  # so the parent's threads are running
    workers = {"num_workers": 2, "multiprocessing_context": start_method, "timeout": 300}
    assert list(DataLoader(range(4), batch_size=None, collate_fn=in_both_front_ends, **workers)) == expected


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.stress)])
def test_data_loader_workers(start_method):
    run_in_child(load_with_workers, start_method)
