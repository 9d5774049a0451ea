"""Small models with PEFT's LoRA adapters."""

import warnings

import peft
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

BATCH = {"x": torch.linspace(-2, 2, 192).view(4, 3, 16)}


class TwoLayers(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.first, self.second, self.checkpointed = nn.Linear(16, 16), nn.Linear(16, 16), checkpointed

    def forward(self, x):
        x = self.first(x.to(self.first.weight.dtype)).tanh()
        return checkpoint(self.second, x, use_reentrant=False) if self.checkpointed else self.second(x)


def config(**options):
    """With `lora_B` not zero, so that the dropout shows in the output."""
    defaults = {
        "r": 4,
        "lora_dropout": 0.25,
        "init_lora_weights": False,
        "target_modules": ["first", "second"],
    }
    return peft.LoraConfig(**defaults | options)


def adapt(model, **options):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        return peft.get_peft_model(model, config(**options)).train()


def two_layers(dtype=torch.float32, checkpointed=False, **options):
    torch.manual_seed(0)
    return adapt(TwoLayers(checkpointed).to(dtype), **options)
