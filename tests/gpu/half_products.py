"""The judge of attention whose products take half-type operands, as the fused kernels' do.

The shared judges hold every step to float32. Here the yardstick is attention that is exact but for the
roundings that tensor cores need, which PyTorch's fused kernels make too: the weights and the scores' gradient
enter their products in the inputs' type, and backward reads the output as it was stored.
"""

import numpy as np

from tests import reference
from tests.cases.judges import DIFFERENTIABLE, _assert_form, _check_like_plain, _refuse
from tests.reference.attention import _dsinks, _forward, _sum_heads


@np.errstate(all="ignore")
def _with_half_operands(stored_out, dy, dlse, q, k, v, where=None, **options):
    """`(out, dq, dk, dv, dbias, dsinks)`."""

    def rounded(array):
        return array.astype(q.dtype).astype(float)

    saved, bias, dy = _forward(q, k, v, where, **options), options.get("bias"), dy.astype(float)
    dropped = reference.apply_mask(rounded(saved.weights), saved.keep, saved.p)
    delta = (dy * stored_out.astype(float)).sum(-1, keepdims=True) - (0 if dlse is None else dlse[..., None])
    dlogits = saved.weights * (reference.apply_mask(dy @ saved.v.mT, saved.keep, saved.p) - delta)
    dscores = rounded(dlogits * saved.slope) * saved.scale
    return (
        dropped @ saved.v,
        reference.sum_to_shape(dscores @ saved.k, q.shape),
        _sum_heads(dscores.mT @ saved.q, k),
        _sum_heads(dropped.mT @ dy, v),
        None if bias is None else reference.sum_to_shape(dlogits, bias.shape),
        None if options.get("sinks") is None else _dsinks(-saved.sink_weights * delta),
    )


def check_attention(out, gradients, dy, arguments):
    """Each result errs at most twice as much as the yardstick. `lse` meets no half-type operand."""
    (out, lse), (dy, dlse) = (each if isinstance(each, tuple) else (each, None) for each in (out, dy))
    dtype = arguments["q"].dtype
    if lse is not None:
        exact, plain = (reference.attention_lse(**arguments, compute=t) for t in (np.float64, np.float32))
        _check_like_plain("lse", lse, exact, plain, reference.lse_conditioning(**arguments), dtype)
    exact = reference.attention(**arguments), *reference.attention_backward(dy, **arguments, dlse=dlse)
    yardstick = _with_half_operands(out, dy, dlse, **arguments)
    conditioning = reference.attention_conditioning(dy, **arguments, dlse=dlse)
    given = [(i, name) for i, name in enumerate(DIFFERENTIABLE, 1) if arguments.get(name) is not None]
    _assert_form(out, exact[0].shape, dtype)
    _check_like_plain("out", out, exact[0], yardstick[0], conditioning[0], dtype)
    _refuse((exact[0] == 0) & (out != 0), out, exact[0], "exact zeros")
    for (i, name), gradient in zip(given, gradients, strict=True):
        _assert_form(gradient, arguments[name].shape, arguments[name].dtype)
        _check_like_plain(f"d{name}", gradient, exact[i], yardstick[i], conditioning[i], dtype)
        unseen = ~np.isfinite(arguments[name]) & (exact[i] == 0)
        _refuse(unseen & (gradient != 0), gradient, exact[i], f"exact zeros in d{name}")
