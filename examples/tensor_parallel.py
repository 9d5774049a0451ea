"""Train one small transformer twice, whole and tensor-parallel, and see that the losses agree.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/tensor_parallel.py

The model is ordinary PyTorch with dropout. Once it is patched, a mask depends only on the seed and on an
element's place in the whole tensor, so splitting the work changes nothing but the rounding. Any rank
count that divides the 12 heads will do.
"""

import copy
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import keepbit.torch

WIDTH, HEADS, LENGTH, BATCH, DROPOUT = 48, 12, 32, 8, 0.1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x):
        normed = self.attention_norm(x)
        q, k, v = (
            projection(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        p = DROPOUT if self.training else 0.0
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)  # split by heads
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        hidden = self.dropout(F.gelu(self.up(self.mlp_norm(x))))  # split by features
        return x + self.dropout(self.down(hidden))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text):
        return self.head(self.blocks(self.letters(text) + self.places.weight))


def split(model, mesh):
    # use_local_output=False hands on DTensors, which know their place in the whole. A plain local piece
    # does not, and would get a mask that depends on the number of ranks.
    columns, rows = ColwiseParallel(use_local_output=False), RowwiseParallel()
    plan = {"query": columns, "key": columns, "value": columns, "out": rows, "up": columns, "down": rows}
    for block in model.blocks:
        parallelize_module(block, mesh, plan)
    return model


def train(model, steps):
    text = torch.tensor(list("".join(topics.values()).encode()[:50_000]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1)  # alike on all ranks, which see the same batches and the same replicated tensors
    losses = []
    for _ in range(steps):
        batch = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def both_curves(mesh, steps):
    torch.manual_seed(0)
    whole = keepbit.torch.patch(Transformer())
    parallel = split(copy.deepcopy(whole), mesh)
    return train(whole, steps), train(parallel, steps)


def main():
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    whole, parallel = both_curves(init_device_mesh("cpu", (ranks,)), steps=20)
    if dist.get_rank() == 0:
        print(f"{'step':>4} {'whole':>10} {f'{ranks} ranks':>10} {'difference':>11}")
        for step, (one, many) in enumerate(zip(whole, parallel, strict=True), 1):
            print(f"{step:>4} {one:>10.6f} {many:>10.6f} {abs(one - many):>11.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
