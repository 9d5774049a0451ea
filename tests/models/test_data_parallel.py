"""DDP and FSDP2, on two processes that meet through a file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import keepbit.torch as kb
from tests.models import adapters, families
from tests.models.families import build
from tests.models.observing import assert_same_step, step

RANKS = 2
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def averaged_step(model, batch, rank):
    """What any data-parallel step must give: this rank's output, and the mean of all ranks' gradients."""
    steps = [step(kb.patch(model), batch, seed=seed) for seed in range(RANKS)]
    return steps[rank][0], [sum(parts) / RANKS for parts in zip(*(part for _, part in steps), strict=True)]


def shard(model, is_unit):
    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    for module in [*filter(is_unit, model.modules()), model]:
        fully_shard(module, mesh=mesh)
    return model


def check_sharded(model, batch, rank, expected):
    y, gradients = step(model, batch, seed=rank)
    assert_same_step((y, [gradient.full_tensor() for gradient in gradients]), expected)


def check_rank(rank, store):
    dist.init_process_group("gloo", Path(store).as_uri(), world_size=RANKS, rank=rank)
    model, batch = build(families.bart)
    expected = averaged_step(model, batch, rank)
    assert_same_step(step(DistributedDataParallel(model), batch, seed=rank), expected)

    def is_layer(module):
        return type(module).__name__.endswith("Layer")

    check_sharded(shard(kb.patch(build(families.bart).model), is_layer), batch, rank, expected)
    model = kb.patch(shard(build(families.bart).model, is_layer))
    check_sharded(model, batch, rank, expected)
    model.activation_checkpointing_enable()
    check_sharded(model, batch, rank, expected)

    expected = averaged_step(adapters.two_layers(), adapters.BATCH, rank)
    for is_unit in (lambda module: hasattr(module, "lora_A"), lambda module: type(module) is torch.nn.Linear):
        check_sharded(shard(kb.patch(adapters.two_layers()), is_unit), adapters.BATCH, rank, expected)
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform == "win32", reason="under Wine, a bare all_reduce of gloo's never returns")
def test_ddp_and_fsdp2_give_the_mean_of_the_ranks_gradients(tmp_path):
    command = [sys.executable, "-m", "tests.models.test_data_parallel", str(tmp_path / "store")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([*command, str(rank)], env=environment, cwd=Path(__file__).parents[2])
        for rank in range(RANKS)
    ]
    try:
        assert [process.wait(timeout=600) for process in ranks] == [0] * RANKS
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    check_rank(int(sys.argv[2]), sys.argv[1])
    os._exit(0)  # gloo's threads may free a tensor while Python shuts down, and PyTorch then aborts
