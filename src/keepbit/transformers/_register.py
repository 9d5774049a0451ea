"""`register`, and the checks of a model that asks for the back end.

Each call is checked at the model, by hooks, since a request may never reach attention. They stay, and do
nothing, if the model goes on to another implementation.
"""

import functools
from typing import Any

import transformers
from transformers import PreTrainedModel

from keepbit.torch._private.modules import hooks_of
from keepbit.transformers._keywords import refusal
from keepbit.transformers._kinds import AROUND, NAME, Args, Kwargs, by_name, has_own_attention, is_tower
from keepbit.transformers._offsets import admit_offsets, check_arrival, has_offsets
from keepbit.transformers._stock import attend, make_mask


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


def _admit(model: Any) -> None:
    if has_own_attention(type(model)) and not is_tower(model):
        raise ValueError(
            f"{type(model).__name__} has attention of its own, so it cannot take "
            'attn_implementation="keepbit"; use attn_implementation="eager"'
        )
    for part in model.modules():  # transformers does not ask the parts that share the config
        shares_config = isinstance(part, PreTrainedModel) and part.config is model.config
        if shares_config and _before_call not in hooks_of(part)[0].values():
            part.register_forward_pre_hook(_before_call, with_kwargs=True)
            part.register_forward_hook(_after_call, with_kwargs=True)


@functools.cache
def _check_every_choice() -> None:
    """transformers takes any registered name for any model, and has no other place to refuse one."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_and_check(self: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(self, *args, **kwargs)
        if chosen == NAME:
            _admit(self)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_and_check


def register() -> None:
    """Make `attn_implementation="keepbit"` available to every model in this process.

    It changes no model that does not ask for it, and may be called again.
    """
    # An attention function that has no mask function of its name is silently given no mask.
    transformers.AttentionMaskInterface.register(NAME, make_mask)
    transformers.AttentionInterface.register(NAME, attend)
    _check_every_choice()
