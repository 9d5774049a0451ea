"""Dropout in whole models: `patch`, `unpatch`, `coverage` and `mc_dropout`."""

from keepbit.torch._models.coverage import Site, coverage
from keepbit.torch._models.patching import patch, unpatch
from keepbit.torch._models.sampling import mc_dropout

__all__ = ["Site", "coverage", "mc_dropout", "patch", "unpatch"]
