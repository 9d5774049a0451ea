"""Dropout with a bool mask."""

from keepbit._contract.arrays import compute_type, promoted_type, type_name
from keepbit._contract.dropout import keep_scale
from keepbit._formulas.namespace import Array, Namespace


def apply_mask(xp: Namespace, x: Array, keep: Array | None, p: float) -> Array:
    """Scale what `keep` keeps and zero the rest. This is its own transpose, so it is backward too."""
    if keep is None:
        return x
    if p == 0.0:
        return xp.where(keep, x, 0.0)
    if p == 1.0:
        keep = xp.zeros_like(keep)
    scaled = xp.cast(xp.fence(x), xp.compute_type(x)) * keep_scale(p)
    return xp.cast(xp.where(keep, scaled, 0.0), x.dtype)


def dropout_add(
    xp: Namespace, x: Array, residual: Array | None, bias: Array | None, keep: Array | None, p: float
) -> Array:
    """`residual + dropout(x + bias)`, in the promoted type of those that are given."""
    result_type = promoted_type(*(type_name(term) for term in (x, residual, bias) if term is not None))
    compute = getattr(xp, compute_type(result_type))

    def term(array: Array) -> Array:
        return xp.cast(xp.fence(array), compute)

    y = term(x) if bias is None else term(x) + term(bias)
    y = apply_mask(xp, y, keep, p)
    if residual is not None:
        y = term(residual) + term(y)
    return xp.cast(y, getattr(xp, result_type))
