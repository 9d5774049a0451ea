"""Models that people write by hand."""

import torch
from torch import Tensor, nn

import keepbit.torch as kb

P = 0.1


def relu_mlp(width: int) -> nn.Module:
    hidden = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU(), nn.Dropout(P))]
    return nn.Sequential(*hidden, nn.Linear(width, 10))


class Attention(nn.Module):
    """Causal, and written out as nanoGPT's is, unless it is `fused`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.fused = heads, False
        self.qkv, self.out, self.dropout = nn.Linear(width, 3 * width), nn.Linear(width, width), nn.Dropout(P)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            y = kb.attention(q, k, v, causal=True, dropout_p=P, training=self.training)
        else:
            later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(later, -torch.inf)
            y = self.dropout(scores.softmax(-1)) @ v
        return self.out(y.transpose(1, 2).flatten(2))


class NanoGPT(nn.Module):
    """At the size of nanoGPT's model of letters."""

    def __init__(self, width: int = 384, heads: int = 6, depth: int = 6, letters: int = 65) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(letters, width), nn.Embedding(1024, width)
        self.dropout, self.branches = nn.Dropout(P), nn.ModuleList()
        for _ in range(depth):
            mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            for layers in ([Attention(width, heads)], mlp):
                self.branches.append(nn.Sequential(nn.LayerNorm(width), *layers, nn.Dropout(P)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, letters))

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.dropout(self.letters(input_ids) + self.places.weight[: input_ids.shape[1]])
        for branch in self.branches:
            x = x + branch(x)
        return self.head(x)

    def fuse(self) -> "NanoGPT":
        for module in self.modules():
            if isinstance(module, Attention):
                module.fused = True
        return self
