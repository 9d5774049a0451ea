"""`register`."""

import transformers

from keepbit.transformers._attention import attention_forward
from keepbit.transformers._mask_builder import build_mask

NAME = "keepbit"


def register() -> None:
    """Make `attn_implementation="keepbit"` available to every model in this process.

    It changes no model that does not ask for it, and may be called again.
    """
    # An attention function that has no mask function of its name is silently given no mask.
    transformers.AttentionMaskInterface.register(NAME, build_mask)
    transformers.AttentionInterface.register(NAME, attention_forward)
