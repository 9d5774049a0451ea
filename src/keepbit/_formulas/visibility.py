"""`where`, `lengths`, `starts`, `causal`, `window` and a -inf in `bias`, as one bool array."""

import math
from typing import Any

from keepbit._contract.arrays import type_name
from keepbit._contract.bitmask import rebuild_bitmask
from keepbit._contract.masks import Band
from keepbit._formulas.namespace import Array, Namespace


def _before(xp: Namespace, x: Array, bounds: Array, axis: int) -> Array:
    j = xp.positions(x.shape[axis], x).reshape((x.shape[axis], *(1,) * (x.ndim - 1 - axis)))
    signed = xp.cast(bounds, j.dtype)
    if type_name(bounds).startswith("uint"):
        return (j < signed) | (signed < 0)  # the largest bounds wrap round
    return j < signed


def _within_band(xp: Namespace, x: Array, band: Band, query_start: Any) -> Array:
    distance = xp.positions(x.shape[-1], x) - xp.positions(x.shape[-2], x)[:, None]
    limits = xp.iinfo(distance.dtype)

    def moved(side: Any) -> Array:
        if isinstance(side, int) and isinstance(query_start, int):
            return min(max(side + query_start, limits.min), limits.max)
        if isinstance(side, int):  # half the range is left for the start
            side = min(max(side, limits.min // 2), limits.max // 2)
        return side + query_start

    if band.low is None:
        return distance <= moved(band.high)
    if band.high is None:
        return distance >= moved(band.low)
    return (distance >= moved(band.low)) & (distance <= moved(band.high))


def restrict(
    xp: Namespace,
    visible: Array,
    axis: int,
    options: Any,
    where: Array | None = None,
    lengths: Array | None = None,
    starts: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """Hide more of `visible`, which has the data's whole shape. `bias` is in the compute type.

    `options` are softmax's or attention's.
    """
    band, query_start = options.band, getattr(options, "query_start", 0)
    if options.where_shape is not None:
        where = rebuild_bitmask(where, options.where_shape).to_bool()
    if where is not None:
        visible = visible & xp.cast(where, xp.bool)
    if lengths is not None:
        visible = visible & _before(xp, visible, lengths, axis)
    if starts is not None:
        visible = visible & ~_before(xp, visible, starts, axis)
    if band.low is not None or band.high is not None:
        visible = visible & _within_band(xp, visible, band, query_start)
    if bias is not None:
        visible = visible & (bias != -math.inf)
    return visible
