"""keepbit's attention as a back end for Hugging Face's transformers."""

from keepbit._contract.extras import needs_extra as _needs_extra

with _needs_extra("transformers", "torch", "transformers"):
    from keepbit.transformers import _version  # noqa: F401
    from keepbit.transformers._register import register
    from keepbit.transformers._requests import _after_call, _before_call

__all__ = ["register"]

# Pickled models name these, by a path that need never move.
_before_call.__module__ = _after_call.__module__ = __name__
