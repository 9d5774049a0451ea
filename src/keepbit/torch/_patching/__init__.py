"""Dropout in whole models: `patch`, `unpatch`, `coverage` and `mc_dropout`."""

from keepbit.torch._patching.classes.entries import _CoveredForward
from keepbit.torch._patching.classes.subclasses import _restore_patched
from keepbit.torch._patching.coverage.sites import Site
from keepbit.torch._patching.coverage.trial import coverage
from keepbit.torch._patching.monte_carlo import mc_dropout
from keepbit.torch._patching.patch import patch, unpatch

__all__ = ["Site", "_CoveredForward", "_restore_patched", "coverage", "mc_dropout", "patch", "unpatch"]
