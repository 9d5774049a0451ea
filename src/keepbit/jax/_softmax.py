"""Masked softmax on JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from keepbit._contract.masks import Causal, Window, fitted_bounds
from keepbit._contract.softmax import check_softmax
from keepbit.jax._arguments import given, info, optional, static, visibility_operands
from keepbit.jax._primitive import run
from keepbit.jax._softmax_tasks import Softmax


def _softmax(log: bool, x: Any, where: Any, lengths: Any, bias: Any, **given_options: Any) -> jax.Array:
    x = given("x", x)
    where, lengths, bias = (
        optional("where", where),
        optional("lengths", fitted_bounds(lengths)),
        optional("bias", bias),
    )
    options = check_softmax(
        info(x),
        {
            name: info(mask)
            for name, mask in {"where": where, "lengths": lengths, "bias": bias}.items()
            if mask is not None
        },
        **{name: static(name, value) for name, value in given_options.items()},
        log=log,
    )
    operands = {"x": jnp.asarray(x)} | visibility_operands(x.shape, options.axis, where, lengths, bias)
    return run(Softmax(options._replace(axis=options.axis - x.ndim)), operands)[0]


def masked_softmax(
    x: ArrayLike,
    where: ArrayLike | None = None,
    *,
    axis: int = -1,
    lengths: ArrayLike | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: ArrayLike | None = None,
    scale: float = 1.0,
    temperature: float = 1.0,
) -> jax.Array:
    """`softmax((x * scale + bias) / temperature)` along `axis`, over the visible elements.

    A hidden element gives exactly 0 whatever it holds, and a row with nothing visible gives zeros and
    zero gradients. `where`, `lengths` and `bias` may be traced; the other options are static.

    Args:
        x: A float16, bfloat16, float32 or float64 array. A -inf in it is hidden.
        where: Bool or integer; false hides. It broadcasts to `x`, and has `x`'s rank or at most 1.
        axis: The axis to normalize.
        lengths: Integers that hide position `j` if `j >= length`. Its axes are `x`'s other axes, from
            the left.
        causal: True, "upper_left" or "lower_right". True needs the last two axes to be equal.
        window: `(left, right)`, how far from the diagonal a row sees; None sets no limit.
        bias: A float array that broadcasts to `x`. A -inf in it hides.
        scale: A finite number above 0.
        temperature: A finite number above 0.
    """
    options = {"axis": axis, "causal": causal, "window": window, "scale": scale, "temperature": temperature}
    return _softmax(False, x, where, lengths, bias, **options)


def masked_log_softmax(
    x: ArrayLike,
    where: ArrayLike | None = None,
    *,
    axis: int = -1,
    lengths: ArrayLike | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: ArrayLike | None = None,
    scale: float = 1.0,
    temperature: float = 1.0,
) -> jax.Array:
    """The logarithm of `masked_softmax`, with the same arguments. A hidden element gives -inf."""
    options = {"axis": axis, "causal": causal, "window": window, "scale": scale, "temperature": temperature}
    return _softmax(True, x, where, lengths, bias, **options)
