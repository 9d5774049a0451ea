"""What kind of thing a Hugging Face model is, by what it declares."""

import functools
import inspect
import sys
from typing import Any

import torch
from transformers import PreTrainedModel

NAME = "keepbit"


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


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments that are not None."""
    given = dict(zip(parameters_of(type(module)), args, strict=False)) | kwargs
    return {name: value for name, value in given.items() if value is not None}


def is_tower(model: Any) -> bool:
    """Whether it takes images or sound, say, and no text."""
    if any(name in parameters_of(type(model)) for name in ("input_ids", "decoder_input_ids")):
        return False
    return model.main_input_name != "input_ids" or "text" not in model.input_modalities
