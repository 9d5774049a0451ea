"""keepbit for Hugging Face's transformers: an attention back end, and models that skip their padding."""

from keepbit._contract.extras import needs_extra as _needs_extra

with _needs_extra("transformers", "torch", "transformers"):
    from keepbit.transformers import _version  # noqa: F401
    from keepbit.transformers._patch import _AroundLayer, _AroundModel, patch, unpatch
    from keepbit.transformers._register import _after_call, _before_call, register
    from keepbit.transformers._unpadding.calls import _after_logits, _before_logits

__all__ = ["patch", "register", "unpatch"]

# Pickled models name these, by a path that need never move.
for _stored in (_before_call, _after_call, _AroundModel, _AroundLayer, _before_logits, _after_logits):
    _stored.__module__ = __name__
