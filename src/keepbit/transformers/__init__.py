"""keepbit's attention as a back end for Hugging Face's transformers."""

from keepbit._contract.extras import needs_extra as _needs_extra

with _needs_extra("torch", "torch"):
    from keepbit.transformers._register import register

__all__ = ["register"]
