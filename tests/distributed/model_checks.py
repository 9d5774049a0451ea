"""Patched models under DDP, FSDP2 and tensor parallelism. Every rank runs every check."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import keepbit.torch as kt
from examples import ring_attention, tensor_parallel
from tests.distributed.meshes import joined, line


def _encoder():
    layers = [nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True) for _ in range(2)]
    return kt.patch(nn.Sequential(*layers).double())


def _loss_of_rank(model, rank):
    torch.manual_seed(100 + rank)  # the rank's own batch and masks
    x = torch.randn(2, 5, 8, dtype=torch.float64)
    return (model(x) * x).sum()


def _assert_gradients_are_the_mean_over_ranks(parallel, single):
    ranks = dist.get_world_size()
    _loss_of_rank(parallel, dist.get_rank()).backward()
    (sum(_loss_of_rank(single, rank) for rank in range(ranks)) / ranks).backward()
    assert_close([joined(x.grad) for x in parallel.parameters()], [x.grad for x in single.parameters()])
    # PyTorch's own masks would differ, so the agreement above shows that keepbit served the parallel model.
    assert not torch.allclose(_loss_of_rank(single, 0), _loss_of_rank(kt.unpatch(single), 0))


def check_ddp():
    model = _encoder()
    _assert_gradients_are_the_mean_over_ranks(DistributedDataParallel(copy.deepcopy(model)), model)


def check_fsdp2_patched_before_or_after():
    for patch_first in (True, False):
        torch.manual_seed(0)
        model = _encoder()
        parallel = copy.deepcopy(model) if patch_first else kt.unpatch(copy.deepcopy(model))
        for module in (*parallel, parallel):
            fully_shard(module, mesh=line())
        _assert_gradients_are_the_mean_over_ranks(parallel if patch_first else kt.patch(parallel), model)


def check_twenty_tensor_parallel_steps_match_one_process():
    whole, split = tensor_parallel.both_curves(line(), steps=20)
    assert whole[-1] < whole[0] - 0.5
    assert_close(split, whole, rtol=1e-5, atol=0)


def check_the_ring_attention_example():
    assert max(ring_attention.largest_errors(70)) < 1e-5
