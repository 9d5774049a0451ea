"""What kind of thing a Hugging Face model is, by what it declares."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from keepbit.torch._patching.roles import stock_class

NAME = "keepbit"
AROUND = "_keepbit_around"  # `keepbit.torch.patch` hands a module's calls to this attribute

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def globals_beside(kind: type) -> list[dict[str, Any]]:
    """Those of the files that define the class and its bases, short of transformers' own base."""
    bases = (base for base in kind.__mro__ if base not in PreTrainedModel.__mro__)
    return [getattr(sys.modules.get(base.__module__), "__dict__", {}) for base in bases]


def has_own_attention(kind: Any) -> bool:
    """Whether it defines attention that never asks which implementation to call."""
    asks = kind._supports_sdpa or any("ALL_ATTENTION_FUNCTIONS" in each for each in globals_beside(kind))
    return not (asks or kind._can_set_attn_implementation())


@functools.lru_cache(maxsize=1024)
def _parameters(kind: Any) -> tuple[str, ...]:
    _, *parameters = inspect.signature(kind.forward).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


@torch.compiler.assume_constant_result
def parameters_of(kind: type) -> tuple[str, ...]:
    """The names of `forward`'s arguments, in order."""
    return _parameters(kind)


def by_name(module: Any, args: Args, kwargs: Kwargs) -> Kwargs:
    """A call's arguments that are not None."""
    given = dict(zip(parameters_of(type(module)), args, strict=False)) | kwargs
    return {name: value for name, value in given.items() if value is not None}


def is_tower(model: Any) -> bool:
    """Whether it takes images or sound, say, and no text."""
    if any(name in parameters_of(type(model)) for name in ("input_ids", "decoder_input_ids")):
        return False
    return model.main_input_name != "input_ids" or "text" not in model.input_modalities


def classes_in(model: nn.Module) -> tuple[str, ...]:
    return tuple(type(module).__name__.removeprefix("FSDP") for module in model.modules())


def layers_of(model: Any) -> list[tuple[str, nn.Module]]:
    """The members of its outermost lists, unless it records hidden states from further in."""
    recorded = (model._can_record_outputs or {}).get("hidden_states")

    def search(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            if isinstance(child, PreTrainedModel) or next(child.parameters(), None) is None:
                continue
            is_plain = type(child).__module__.startswith("torch.nn")
            holds_layers = any(stock_class(each) is recorded for each in list(child.modules())[1:])
            if isinstance(module, nn.ModuleList) and not (is_plain or holds_layers):
                yield prefix + name, child
            else:
                yield from search(child, f"{prefix}{name}.")

    return list(search(model, ""))
