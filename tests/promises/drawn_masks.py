"""Eager CPU calls that draw their own seed. Each gives ones where it kept, on any processor."""

import hashlib

import torch
import torch.nn.functional as F
from torch import nn

import keepbit.torch as kb


def ones(*shape, grad=False):
    return torch.ones(shape, requires_grad=grad)


def weights_of(attend, **options):
    """Equal scores and one-hot values, so that the output is the dropped weights."""
    q = torch.zeros(2, 3, 40, 40, requires_grad=True)
    return attend(q, q, torch.eye(40).expand_as(q), dropout_p=0.3, **options)


class EveryKindOfSite(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(0.2), nn.Dropout2d(0.3), nn.Dropout(0.1, inplace=True))

    def forward(self, x):
        x = F.dropout(self.layers(x), 0.1, self.training)
        return torch.dropout(x, 0.1, self.training) * weights_of(F.scaled_dot_product_attention)


def sampled():
    with kb.mc_dropout(nn.Sequential(nn.Dropout(0.2), nn.Dropout1d()).eval()) as model, torch.no_grad():
        return model(ones(4, 50, 3))


CALLS = {
    "draw_seed": lambda: kb.draw_seed() >> torch.arange(64) & 1,
    "dropout": lambda: kb.dropout(ones(7, 99), 0.3),
    "dropout with grad": lambda: kb.dropout(ones(7, 99, grad=True), 0.3),
    "dropout, transposed": lambda: kb.dropout(ones(7, 99).T, 0.3),
    "dropout in place": lambda: kb.dropout(ones(7, 99), 0.3, inplace=True),
    "dropout, shared": lambda: kb.dropout(ones(7, 3, 99), 0.3, shared_axes=1),
    "dropout's mask": lambda: kb.dropout(ones(7, 99), 0.3, return_mask=True)[1].to_bool(),
    "dropout1d": lambda: kb.dropout1d(ones(7, 30, 2), 0.3),
    "dropout2d": lambda: kb.dropout2d(ones(7, 30, 2, 2), 0.3),
    "dropout3d": lambda: kb.dropout3d(ones(7, 30, 1, 2, 2), 0.3),
    "drop_path": lambda: kb.drop_path(ones(99, 2), 0.3),
    "dropout_add": lambda: kb.dropout_add(ones(7, 99), torch.zeros(99), 0.3),
    "dropout_linear": lambda: kb.dropout_linear(ones(7, 99, grad=True), torch.eye(99), p=0.3),
    "dropout_linear, narrow": lambda: kb.dropout_linear(ones(1024, 64), torch.eye(64), p=0.3),
    "keep_mask": lambda: kb.keep_mask((7, 99), 0.3, seed=None).to_bool(),
    "attention": lambda: weights_of(kb.attention, causal=True),
    "scaled_dot_product_attention": lambda: weights_of(kb.scaled_dot_product_attention),
    "Dropout": lambda: kb.Dropout(0.3)(ones(7, 99)),
    "patch": lambda: kb.patch(EveryKindOfSite())(ones(2, 3, 40, 40, grad=True)),
    "mc_dropout": sampled,
}


def fingerprint(call):
    """Of two masks in a row, so that it also shows how far a call moves the generator."""
    torch.manual_seed(1234)
    return hashlib.sha256(torch.stack([call() != 0, call() != 0]).numpy().tobytes()).hexdigest()
