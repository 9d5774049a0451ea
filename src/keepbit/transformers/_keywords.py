"""Which of the keywords that attention is left with may be passed over.

A model hands its layers all the keywords that it was called with, so most have nothing to do with attention.
One matters if the model's own eager attention function reads it.
"""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import nn

# These select keys in ways that "eager" is told of by its mask, and other back ends are not.
_SELECT_KEYS = ("block_indices", "block_table", "read_index", "write_index")
# These say nothing new, or nothing of attention.
_HARMLESS = (
    *("position_ids", "cache_position", "seq_idx", "max_length_q", "max_length_k", "deterministic"),
    *("use_cache", "return_dict", "output_hidden_states", "output_router_logits", "num_items_in_batch"),
)


@functools.lru_cache(maxsize=1024)
def _read_by_eager(kind: type) -> frozenset[str] | None:
    """The keywords named by the eager functions beside the layer's classes. None if there are none."""
    functions = [
        inspect.unwrap(value)
        for base in kind.__mro__
        for name, value in getattr(sys.modules.get(base.__module__), "__dict__", {}).items()
        if "eager_attention" in name and inspect.isfunction(value)
    ]
    names = {name for function in functions for name in inspect.signature(function).parameters}
    # As in `kwargs.get("head_mask")`.
    names.update(text for each in functions for text in each.__code__.co_consts if isinstance(text, str))
    return frozenset(names) if functions else None


@torch.compiler.assume_constant_result
def _may_matter(kind: type, keyword: str) -> bool:
    read = _read_by_eager(kind)
    return keyword not in _HARMLESS if read is None else keyword in read


def _refusal(module: nn.Module, what: str) -> NotImplementedError:
    return NotImplementedError(
        f'{type(module).__name__} asks for {what}, which attn_implementation="keepbit" cannot honour; '
        'use attn_implementation="eager"'
    )


def check_keywords(module: nn.Module, keywords: dict[str, Any]) -> None:
    by_config = getattr(getattr(module, "config", None), "output_attentions", False)
    if keywords.get("output_attentions", by_config):
        raise _refusal(module, "output_attentions=True")
    for keyword, value in keywords.items():
        if value is None or keyword == "output_attentions":
            continue
        if keyword == "cache" and "Paged" in type(value).__name__:
            raise _refusal(module, "a paged cache")
        if keyword in _SELECT_KEYS or _may_matter(type(module), keyword):
            raise _refusal(module, f"{keyword}=")
