"""What a call asks of a model, checked at the model, since a request may never reach attention."""

from typing import Any

from keepbit.transformers._keywords import refusal
from keepbit.transformers._kinds import NAME, by_name, is_tower
from keepbit.transformers._offsets import OFFSETS, check_arrival, expect_offsets

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def has_offsets(kwargs: Kwargs) -> bool:
    return any(kwargs.get(name) is not None for name in OFFSETS)


def _before_call(model: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if model.config._attn_implementation != NAME:
        return args, kwargs
    given = by_name(model, args, kwargs)
    if given.get("output_attentions", model.config.output_attentions):
        raise refusal(model, "output_attentions=True")
    if has_offsets(kwargs):
        if is_tower(model):  # They describe the text.
            return args, {name: value for name, value in kwargs.items() if name not in OFFSETS}
        expect_offsets(model, given)
    return args, kwargs


def _after_call(model: Any, args: Args, kwargs: Kwargs, output: Any) -> None:
    if has_offsets(kwargs) and model.config._attn_implementation == NAME:
        check_arrival(model)


def add_hooks(model: Any) -> None:
    """They stay, and do nothing, if the model goes on to another implementation."""
    if _before_call not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_call, with_kwargs=True)
        model.register_forward_hook(_after_call, with_kwargs=True)
