"""`register`, and the check of a model that asks for the back end."""

import functools
from typing import Any

import transformers
from transformers import PreTrainedModel

from keepbit.transformers._kinds import NAME, has_own_attention, is_tower
from keepbit.transformers._requests import add_hooks
from keepbit.transformers._stock import attend, make_mask


def _admit(model: Any) -> None:
    if has_own_attention(type(model)) and not is_tower(model):
        raise ValueError(
            f"{type(model).__name__} has attention of its own, so it cannot take "
            'attn_implementation="keepbit"; use attn_implementation="eager"'
        )
    for part in model.modules():  # transformers does not ask the parts that share the config
        if isinstance(part, PreTrainedModel) and part.config is model.config:
            add_hooks(part)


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
