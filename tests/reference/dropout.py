"""Dropout, to the bit."""

import numpy as np

from tests.reference.dtypes import compute_type, promoted_type
from tests.reference.stream import keep_mask


@np.errstate(all="ignore")
def apply_mask(x, keep, p):
    """`keep` is a bool array or None. This is also dropout's backward."""
    dtype, compute = promoted_type(x.dtype), compute_type(x.dtype)
    if keep is None:
        return x.astype(dtype)
    if p == 1:
        return np.zeros(x.shape, dtype)
    return np.where(keep, x.astype(compute) * compute(1 / (1 - p)), compute(0)).astype(dtype)


def dropout(x, p=0.5, *, seed=None, shared_axes=(), training=True, shard=None):
    keep = keep_mask(x.shape, p, seed=seed, shared_axes=shared_axes, shard=shard) if training else None
    return apply_mask(x, keep, p)


@np.errstate(all="ignore")
def dropout_add(x, residual, p, *, bias=None, **options):
    dtype = promoted_type(*(array.dtype for array in (x, residual, bias) if array is not None))
    compute = compute_type(dtype)
    biased = x.astype(compute) if bias is None else np.asarray(x.astype(compute) + bias.astype(compute))
    return np.asarray(residual.astype(compute) + dropout(biased, p, **options)).astype(dtype)
