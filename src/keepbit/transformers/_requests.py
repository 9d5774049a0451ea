"""What a call asks of a model, checked at the model, since a request may never reach attention."""

from typing import Any

from keepbit.torch._private.modules import hooks_of
from keepbit.transformers._keywords import refusal
from keepbit.transformers._kinds import AROUND, NAME, Args, Kwargs, by_name
from keepbit.transformers._offsets import admit_offsets, check_arrival, has_offsets


def _before_call(model: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if model.config._attn_implementation != NAME:
        return args, kwargs
    given = by_name(model, args, kwargs)
    if given.get("output_attentions", model.config.output_attentions) and AROUND not in model.__dict__:
        raise refusal(model, "output_attentions=True")
    return args, admit_offsets(model, given, kwargs) if has_offsets(kwargs) else kwargs


def _after_call(model: Any, args: Args, kwargs: Kwargs, output: Any) -> None:
    if has_offsets(kwargs) and model.config._attn_implementation == NAME:
        check_arrival(model)


def add_hooks(model: Any) -> None:
    """They stay, and do nothing, if the model goes on to another implementation."""
    if _before_call not in hooks_of(model)[0].values():
        model.register_forward_pre_hook(_before_call, with_kwargs=True)
        model.register_forward_hook(_after_call, with_kwargs=True)
