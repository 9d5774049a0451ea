"""Judges. Each takes a result as NumPy arrays, and the arguments that made it."""

import numpy as np

from tests import reference

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")  # attention's inputs, in the order of their gradients


def _refuse(wrong, actual, expected, rule):
    if wrong.any():
        at = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements break the rule: {rule}; "
            f"at {at}, got {actual[at]!r} for {expected[at]!r}"
        )


def _assert_form(actual, shape, dtype):
    assert (actual.shape, actual.dtype.name) == (shape, dtype.name), (
        actual.shape,
        actual.dtype,
        shape,
        dtype,
    )


def assert_same_bits(actual, expected):
    """One shape, type and value, with -0 apart from +0. Any NaN matches any other."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    _assert_form(actual, expected.shape, expected.dtype)
    same = actual == expected
    if actual.dtype.name in reference.FLOATS:
        same = (same & (np.signbit(actual) == np.signbit(expected))) | (np.isnan(actual) & np.isnan(expected))
    _refuse(~same, actual, expected, "the same bits")


def expected_keep(arguments):
    """The bool mask of a dropout or `keep_mask` call, or None in eval."""
    if not arguments.get("training", True):
        return None
    shape = arguments["x"].shape if "x" in arguments else arguments["shape"]
    options = {name: arguments[name] for name in arguments.keys() & {"seed", "shared_axes", "shard"}}
    return reference.keep_mask(shape, arguments["p"], **options)


def check_bits(bits, arguments):
    """Judge the `BitMask.bits` of a dropout or `keep_mask` call."""
    assert_same_bits(bits, reference.pack(expected_keep(arguments)))


def unit(size, dtype):
    """One unit in the last place of `dtype`, for numbers of this size."""
    info = reference.finfo(dtype.name)
    size = np.clip(np.nan_to_num(size), float(info.smallest_normal), float(info.max))
    return np.ldexp(float(info.eps), np.frexp(size)[1] - 1)


@np.errstate(all="ignore")
def assert_within(actual, expected, bound):
    """Finite values are within `bound` of the float64 `expected`. The rest match, once rounded."""
    wide, rounded = actual.astype(np.float64), expected.astype(actual.dtype).astype(np.float64)
    error = np.where((wide == rounded) | (np.isnan(wide) & np.isnan(expected)), 0, np.abs(wide - expected))
    worst = np.max(error / bound, where=error != 0, initial=0)
    _refuse(
        ~(error <= bound) & (error != 0), wide, expected, f"the error bound (worst: {worst:.3g} times it)"
    )


def _row_max(array, axis):
    return np.max(array, axis, where=np.isfinite(array), initial=0, keepdims=True)


def check_softmax(y, arguments, log=False):
    """Hidden elements are exact, and the rest within 8 units (1 in the half types, which round once)."""
    x = arguments["x"]
    _assert_form(y, x.shape, x.dtype)
    expected = (reference.masked_log_softmax if log else reference.masked_softmax)(**arguments)
    size = np.maximum(1, np.abs(expected)) if log else _row_max(expected, arguments.get("axis", -1))
    bound = (1 if y.itemsize == 2 else 8) * unit(size, y.dtype)
    assert_within(y, expected, np.where(expected == (-np.inf if log else 0), 0, bound))


@np.errstate(all="ignore")
def check_softmax_backward(dx, dy, y, arguments, log=False, dbias=None):
    """Judge the gradients against those of `y` as stored. `arguments` are the forward call's."""
    _assert_form(dx, y.shape, y.dtype)
    axis, scale = arguments.get("axis", -1), arguments.get("scale", 1.0)
    temperature = arguments.get("temperature", 1.0)
    backward = reference.masked_log_softmax_backward if log else reference.masked_softmax_backward
    expected = backward(dy, y, axis=axis, temperature=temperature)

    # A gradient is a difference, so its error goes with the size of the two terms.
    y = y.astype(np.float64)
    ignored = y == (-np.inf if log else 0)
    size = np.where(ignored, 0, np.abs(dy.astype(np.float64)))
    if log:
        size = size + np.exp(y) * size.sum(axis, keepdims=True)
    else:
        size = y * (size + (size * y).sum(axis, keepdims=True))
    compute = np.dtype(reference.compute_type(dx.dtype))
    size = _row_max(size, axis) / temperature
    bound = 8 * unit(size * scale, compute) + unit(np.abs(expected * scale), dx.dtype)
    assert_within(dx, expected * scale, np.where(ignored, 0, bound))

    if dbias is not None:
        bias = arguments["bias"]
        _assert_form(dbias, bias.shape, bias.dtype)
        bound = np.where(ignored, 0, 8 * unit(size, compute) + unit(np.abs(expected), dx.dtype))
        expected, bound = (reference.sum_to_shape(array, bias.shape) for array in (expected, bound))
        assert_within(dbias, expected, bound + unit(np.abs(expected), bias.dtype))


@np.errstate(invalid="ignore")
def _check_like_plain(name, actual, exact, plain, conditioning, inputs_dtype):
    """At most twice the error of plain float32 arithmetic, plus the roundings it misses by luck.

    Where a few large terms decide an element, luck is most of that error, and the conditioning is the bound.
    Each bound goes with the size of its own tensor, however small.
    """
    compute = np.dtype(reference.compute_type(inputs_dtype))
    plain_error = _row_max(np.abs(plain - exact), None)
    if compute == np.float64:
        plain_error = plain_error * 2 * 2.0**-29  # float64 has 29 more bits, and `exact` errs as much
    size = _row_max(np.abs(exact), None)
    limits = np.finfo(compute)  # a weight below the smallest normal number may be 0, and has large factors
    usual = 2 * plain_error + 8 * unit(size, compute) + limits.smallest_normal / limits.eps
    arithmetic = np.maximum(usual, 4 * limits.eps * conditioning)
    try:
        assert_within(actual, exact, arithmetic + unit(np.abs(exact), actual.dtype))
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None


def check_attention(out, arguments):
    """Judge the output, or `(out, lse)`. What dropout and the masks make 0 is exactly 0."""
    exact, dtype = reference.attention(**arguments), arguments["q"].dtype
    if arguments.get("return_lse"):
        out, lse = out
        exact_lse, plain = (reference.attention_lse(**arguments, compute=t) for t in (np.float64, np.float32))
        _assert_form(lse, exact_lse.shape, np.dtype(reference.compute_type(dtype)))
        _check_like_plain("lse", lse, exact_lse, plain, reference.lse_conditioning(**arguments), dtype)
    _assert_form(out, exact.shape, dtype)
    plain = reference.attention(**arguments, compute=np.float32)
    (conditioning,) = reference.attention_conditioning(None, **arguments)
    _check_like_plain("out", out, exact, plain, conditioning, dtype)
    _refuse((exact == 0) & (out != 0), out, exact, "exact zeros")


def check_attention_backward(gradients, dy, arguments):
    """Judge `(dq, dk, dv)`, and then `dbias` and `dsinks`, if they follow. Unseen keys get exactly 0.

    With `return_lse`, `dy` is `(dy, dlse)`.
    """
    dy, dlse = dy if isinstance(dy, tuple) else (dy, None)
    exact = reference.attention_backward(dy, **arguments, dlse=dlse)
    plain = reference.attention_backward(dy, **arguments, dlse=dlse, compute=np.float32)
    _, *conditioning = reference.attention_conditioning(dy, **arguments, dlse=dlse)
    assert len(gradients) >= 3
    given = [(i, name) for i, name in enumerate(DIFFERENTIABLE) if arguments.get(name) is not None]
    for (i, name), gradient in zip(given[: len(gradients)], gradients, strict=True):
        _assert_form(gradient, arguments[name].shape, arguments[name].dtype)
        _check_like_plain(f"d{name}", gradient, exact[i], plain[i], conditioning[i], arguments["q"].dtype)
        unseen = ~np.isfinite(arguments[name]) & (exact[i] == 0)
        _refuse(unseen & (gradient != 0), gradient, exact[i], f"exact zeros in d{name}")
