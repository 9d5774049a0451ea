"""Run PyTorch's own samples of the namesakes. Loading them changes global state, so this is a script."""

import warnings

import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db

import keepbit.torch as kt


def samples(name):
    (op,) = [op for op in op_db if op.name == f"nn.functional.{name}"]
    found = [*op.sample_inputs("cpu", torch.float32, True), *op.sample_inputs("cpu", torch.float64, True)]
    assert len(found) > 10
    return found


def check_dropout(name, sample):
    """The masks differ, so all else is compared: what is shared, what is kept, and the gradient."""
    x, options = sample.input, {"p": 0.5, "training": True} | sample.kwargs
    theirs = torch.stack([getattr(F, name)(torch.ones_like(x), **options) for _ in range(40)])
    factors = torch.stack([getattr(kt, name)(torch.ones_like(x), **options, seed=seed) for seed in range(40)])
    assert_close(factors.unique(), theirs.unique())
    for axis in range(1, theirs.ndim):
        assert factors.diff(dim=axis).any() == theirs.diff(dim=axis).any()
    y = getattr(kt, name)(x, **options, seed=0)
    assert_close((y, *torch.autograd.grad(y.sum(), x)), (x * factors[0], factors[0]))


def check_attention(sample):
    inputs, options = (sample.input, *sample.args), dict(sample.kwargs)
    p = options.pop("dropout_p", 0.0)
    q, k, v = (x.double() for x in inputs)
    mask = options.get("attn_mask")
    wide = (
        options | {"attn_mask": mask.double()} if mask is not None and mask.is_floating_point() else options
    )
    identity = torch.eye(k.shape[-2], dtype=torch.float64).expand(*v.shape[:-1], -1)
    weights = F.scaled_dot_product_attention(q, k, identity, **wide)
    if options.get("enable_gqa"):
        v = v.repeat_interleave(q.shape[-3] // v.shape[-3], dim=-3)
    expected = kt.dropout(weights, p, seed=0) @ v
    actual = kt.scaled_dot_product_attention(*inputs, dropout_p=p, seed=0, **options)
    # A logit, and a term of a gradient, is a product of two inputs, and the samples' inputs reach 9.
    tolerance = 64 * 9**2 * torch.finfo(actual.dtype).eps
    dy = torch.rand_like(actual)
    ours, theirs = ((y, *torch.autograd.grad(y, inputs, dy)) for y in (actual, expected.to(actual.dtype)))
    assert_close(ours, theirs, rtol=0, atol=tolerance)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for name in ("dropout", "dropout2d", "dropout3d"):
        for sample in samples(name):
            check_dropout(name, sample)
    # PyTorch has no samples of its own for dropout1d.
    for sample in [sample for sample in samples("dropout2d") if sample.input.ndim == 3]:
        check_dropout("dropout1d", sample)
    for sample in samples("scaled_dot_product_attention"):
        check_attention(sample)
