"""Choosing among the visible: log-probability, entropy and sampling.

All work along the last axis. An array with numbers for each row is contiguous, and may have any shape that
holds them in the rows' order.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from keepbit._contract.arrays import ArrayInfo, Shape, check_float, check_integers, compute_type
from keepbit._contract.kernel import Result, Results
from keepbit._contract.masks import Infos, check_masks
from keepbit._contract.scalars import check_positive
from keepbit._formulas.namespace import Array, Named, Namespace
from keepbit._formulas.visibility import restrict
from keepbit._operators.definition import Definition, Gradient, Needs, Saves
from keepbit._operators.softmax import SoftmaxOptions, exponentiate, form_logits, tempered

# What forward leaves for backward, along the last axis of `stats`. All are finite, but in a row with a NaN.
STATS = ("row_max", "log_sum", "entropy", "index_is_visible")
# exp gives 0 long before this. Holding a logarithm above it keeps `0 * -inf` out of the entropy.
LOWEST_LOG = -1e4


class ChoiceOptions(NamedTuple):
    temperature: float
    where_shape: Shape | None = None  # as in softmax
    # These three are for a sample.
    index_type: str = "int64"
    seed_is_given: bool = False
    mapped_axes: int = 0  # `vmap`'s, along which the random numbers are the same


class UniformOptions(NamedTuple):
    rows: Shape


def check_choice(
    x: ArrayInfo, masks: Infos, index: ArrayInfo | None, temperature: Any, name: str = "x"
) -> ChoiceOptions:
    check_float(name, x.dtype)
    if len(x.shape) == 0:
        raise ValueError(f"{name} has no axes; its last axis must hold the logits to choose among")
    where_shape = check_masks(name, x.shape, len(x.shape) - 1, masks, is_choice=True)
    if index is not None:
        check_integers("index", index)
        if tuple(index.shape) != tuple(x.shape[:-1]):
            raise ValueError(
                f"index has shape {tuple(index.shape)}; it must be {tuple(x.shape[:-1])}, one for each row"
            )
    return ChoiceOptions(check_positive("temperature", temperature), where_shape)


class _Rows(NamedTuple):
    """Each keeps the last axis. A hidden element has `p` 0, and a `log_p` that means nothing."""

    visible: Array
    row_max: Array
    log_sum: Array
    p: Array
    log_p: Array
    surprise: Array  # `-log_p`, but finite
    entropy: Array


def _total(xp: Namespace, terms: Array) -> Array:
    return xp.sum(terms, axis=-1, keepdims=True)


def _rows(xp: Namespace, options: ChoiceOptions, x: Array, where: Array | None) -> _Rows:
    settings = SoftmaxOptions(x.ndim - 1, 1.0, options.temperature, where_shape=options.where_shape)
    visible = restrict(xp, xp.ones_like(x, dtype=xp.bool), settings.axis, settings, where=where)
    # The backward kernel reads `x` as stored, so `stats` must not come from a finer value that led to it.
    logits = form_logits(xp, xp.cast(xp.fence(x), xp.compute_type(x)), visible, None, 1.0)
    if x.shape[-1] == 0:
        zeros = _total(xp, logits)
        return _Rows(visible, zeros, zeros, logits, logits, logits, zeros)
    row_max, shifted, weights, row_sum = exponentiate(xp, logits, settings)
    visible, log_sum = logits != -math.inf, xp.log(row_sum)
    p, log_p = xp.where(visible, weights / row_sum, 0.0), shifted - log_sum
    surprise = xp.where(visible & ~(log_p < LOWEST_LOG), 0.0 - log_p, 0.0)
    row_max = xp.where(row_max == -math.inf, 0.0, row_max)
    return _Rows(visible, row_max, log_sum, p, log_p, surprise, _total(xp, p * surprise))


def _by_row(x: Array, numbers: Array) -> Array:
    return numbers.reshape((*x.shape[:-1], 1))


def _at_index(xp: Namespace, rows: _Rows, index: Array) -> tuple[Array, Array]:
    """Where the index points to a visible element, and whether it does so in each row."""
    is_index = xp.positions(rows.p.shape[-1], rows.p) == _by_row(rows.p, index)
    is_index = is_index & rows.visible & (rows.log_p != -math.inf)
    return is_index, _total(xp, xp.cast(is_index, rows.p.dtype)) > 0


class _OnRows(Definition):
    options_type, is_batched = ChoiceOptions, True

    def split_axes(self, options: ChoiceOptions, rank: int) -> Sequence[int]:
        return range(rank - 1)


class Choice(_OnRows):
    """Too large an index gives NaN. The formula takes one of a signed type."""

    name, operands, results = "choice", ("x", "where", "index"), ("log_prob", "entropy", "stats")
    packed, constant_results = ("index",), ("stats",)

    def describe(self, options: ChoiceOptions, x: ArrayInfo, **others: ArrayInfo) -> Results:
        by_row = Result(tuple(x.shape[:-1]), compute_type(x.dtype))
        results = {"entropy": by_row, "stats": Result((*by_row.shape, len(STATS)), by_row.dtype)}
        return {"log_prob": by_row} | results if "index" in others else results

    def formula(
        self, xp: Namespace, options: ChoiceOptions, x: Array, where: Array = None, index: Array = None
    ) -> Named:
        rows, results = _rows(xp, options, x, where), {}
        is_visible = xp.zeros_like(rows.entropy, dtype=xp.bool)
        if index is not None:
            (is_index, is_visible), index = _at_index(xp, rows, index), _by_row(x, index)
            log_prob = xp.where(is_visible, _total(xp, xp.where(is_index, rows.log_p, 0.0)), -math.inf)
            log_prob = xp.where(index < 0, 0.0, xp.where(index < x.shape[-1], log_prob, math.nan))
            results["log_prob"] = log_prob[..., 0]
        stats = [rows.row_max, rows.log_sum, rows.entropy, xp.cast(is_visible, rows.p.dtype)]
        return results | {"entropy": rows.entropy[..., 0], "stats": xp.detach(xp.concatenate(stats, axis=-1))}

    def saves(self, options: ChoiceOptions, needs: Needs) -> Saves:
        return options, (*self.operands, "stats")

    def gradient(self, options: ChoiceOptions, needs: Needs) -> Gradient:
        return Gradient(CHOICE_BACKWARD, options, ("dlog_prob", "dentropy"), {"x": "out"})


class ChoiceBackward(_OnRows):
    """`stats` only spares the kernel some work: the formula makes it again from the inputs."""

    name, operands = "choice_backward", ("x", "where", "index", "stats", "dlog_prob", "dentropy")
    packed, linear = ("index", "stats", "dlog_prob", "dentropy"), ("dlog_prob", "dentropy")

    def describe(self, options: ChoiceOptions, x: ArrayInfo, **_: ArrayInfo) -> Results:
        return {"out": Result(x.shape, x.dtype, like="x")}

    def formula(self, xp: Namespace, options: ChoiceOptions, x: Array, **others: Array) -> Named:
        rows = _rows(xp, options, x, others.get("where"))

        def term(name: str, slope: Array, counts: Array) -> Array:
            gradient = _by_row(x, others[name])
            counts = counts & ~((gradient == 0) & xp.isnan(rows.log_sum))  # a row of padding may hold NaN
            return xp.where(counts, gradient, 0.0) * xp.where(counts, slope, 0.0)

        dx = xp.zeros_like(rows.p)
        if "dlog_prob" in others:
            is_index, is_visible = _at_index(xp, rows, others["index"])
            dx = dx + term("dlog_prob", xp.cast(is_index, rows.p.dtype) - rows.p, rows.visible & is_visible)
        if "dentropy" in others:
            dx = dx + term("dentropy", rows.p * (rows.surprise - rows.entropy), rows.visible)
        return {"out": xp.cast(tempered(xp, dx, options.temperature), x.dtype)}


class Uniform(Definition):
    """Each row's random number."""

    name, operands, results = "uniform", ("seed",), ("u",)

    def describe(self, options: UniformOptions, **_: ArrayInfo) -> Results:
        return {"u": Result((*options.rows, 2), "float32")}


class Sample(_OnRows):
    """The first position at which the running sum of probabilities passes `u`."""

    name, operands, results = "sample", ("x", "where", "u"), ("index",)
    packed, constant_results = ("u",), results

    def describe(self, options: ChoiceOptions, x: ArrayInfo, **_: ArrayInfo) -> Results:
        return {"index": Result(tuple(x.shape[:-1]), options.index_type)}

    def formula(
        self, xp: Namespace, options: ChoiceOptions, x: Array, u: Array, where: Array = None
    ) -> Named:
        p, length = _rows(xp, options, x, where).p, x.shape[-1]
        position, u = xp.positions(length, x), xp.cast(u.reshape((*x.shape[:-1], 2)), p.dtype)
        if length == 0:
            return {"index": xp.cast(xp.sum(p, axis=-1), position.dtype) - 1}
        passes = (xp.cumsum(p, -1) > _total(xp, u)) & (p > 0)
        # Rounding may leave `u` past the whole row. Its last element that has a chance then stands.
        last = xp.amax(xp.where(p > 0, position, -1), axis=-1)
        return {"index": xp.minimum(xp.amin(xp.where(passes, position, length), axis=-1), last)}

    def batched(self, options: ChoiceOptions, size: int) -> ChoiceOptions:
        return options._replace(mapped_axes=options.mapped_axes + 1)


CHOICE, CHOICE_BACKWARD, UNIFORM, SAMPLE = Choice(), ChoiceBackward(), Uniform(), Sample()
