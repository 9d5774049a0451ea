"""Dropout, with a mask that is drawn or given, and the mask alone."""

from collections.abc import Sequence

from keepbit._contract import arrays
from keepbit._contract.arrays import ArrayInfo, Shape, compute_type, promoted_type, type_name
from keepbit._contract.bitmask import BitMask, check_bits
from keepbit._contract.dropout import DropoutOptions, MaskOptions, describe_bits, keep_scale
from keepbit._contract.kernel import Result, Results
from keepbit._formulas.namespace import Array, Named, Namespace
from keepbit._operators.definition import Definition, Gradient, Needs, Saves


def check_addends(name: str, x: ArrayInfo, residual: ArrayInfo, bias: ArrayInfo | None) -> str:
    """Check `dropout_add`'s arrays, and return the result's type."""
    arrays.check_float(name, x.dtype)
    arrays.check_addend("residual", residual, name, x.shape)
    if bias is not None:
        arrays.check_addend("bias", bias, name, x.shape)
    return _sum_type(x, residual, bias)


def _sum_type(*terms: ArrayInfo | None) -> str:
    return promoted_type(*(term.dtype for term in terms if term is not None))


def check_keep(keep: ArrayInfo, shape: Shape) -> None:
    """Check a given mask against the data's shape."""
    if keep.dtype != "bool":
        raise TypeError(
            f"keep has type {keep.dtype}; it must be a BitMask, None or a bool array, as `keep != 0` is"
        )
    if len(keep.shape) != len(shape) or not arrays.broadcasts_to(keep.shape, shape):
        raise ValueError(
            f"keep has shape {tuple(keep.shape)}, but the data has {tuple(shape)}; it must have "
            "as many axes, each of the data's size or 1"
        )


def check_packed_keep(keep: BitMask, shape: Shape) -> None:
    check_bits(keep.bits, keep.shape)  # a pytree's leaves may be anything, and an array may be resized
    check_keep(ArrayInfo(keep.shape, "bool"), shape)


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


class KeepMask(Definition):
    name, options_type = "keep_mask", DropoutOptions
    operands, results = ("seed",), ("bits",)
    constant_results = results

    def describe(self, options: DropoutOptions, **_: ArrayInfo) -> Results:
        return {"bits": describe_bits(options)}

    def formula(self, xp: Namespace, options: DropoutOptions, **_: Array) -> Named:
        return {}

    def draw(self, options: DropoutOptions) -> DropoutOptions:
        return options._replace(with_bits=True)


class Dropout(Definition):
    """`residual + dropout(x + bias)`, in the promoted type of those that are given."""

    name, options_type = "dropout", DropoutOptions
    operands, results = ("x", "bias", "residual", "seed"), ("out", "bits")
    constant_results, linear, broadcasts = ("bits",), ("x", "bias", "residual"), ("residual",)
    is_batched = True

    def describe(self, options: DropoutOptions, x: ArrayInfo, **addends: ArrayInfo) -> Results:
        out = Result(x.shape, _sum_type(x, *addends.values()), like="x")
        return {"out": out, "bits": describe_bits(options)} if options.with_bits else {"out": out}

    def formula(self, xp: Namespace, options: DropoutOptions, keep: Array | None, **terms: Array) -> Named:
        result_type = promoted_type(*[type_name(term) for term in terms.values()])
        compute = getattr(xp, compute_type(result_type))

        def wide(array: Array) -> Array:
            return xp.cast(xp.fence(array), compute)

        if len(terms) > 1:
            terms = {name: xp.unfused(term) for name, term in terms.items()}
        y = wide(terms["x"]) + wide(terms["bias"]) if "bias" in terms else wide(terms["x"])
        y = apply_mask(xp, y, keep, options.p)
        if "residual" in terms:
            y = wide(terms["residual"]) + wide(y)
        return {"out": xp.cast(y, getattr(xp, result_type))}

    def draw(self, options: DropoutOptions) -> DropoutOptions:
        return options

    def saves(self, options: DropoutOptions, needs: Needs) -> Saves:
        if options.p == 0.0 or not ("x" in needs or "bias" in needs):
            return options, ()
        return options._replace(with_bits=True), ("bits",)

    def gradient(self, options: DropoutOptions, needs: Needs) -> Gradient | None:
        if not self.saves(options, needs)[1]:
            return None
        given = MaskOptions(options.box.shape, options.p)
        return Gradient(APPLY_MASK, given, ("x",), {"x": "out", "bias": "out", "residual": "x"})

    def backward(
        self, xp: Namespace, options: DropoutOptions, needs: Needs, saved: Named, grads: Named
    ) -> Named | None:
        """A front end may keep the seed in place of the bits."""
        if "bits" in saved:
            return super().backward(xp, options, needs, saved, grads)
        dx = xp.run(self, options, x=grads["out"], **saved)["out"] if saved else grads["out"]
        return {"x": dx, "bias": dx, "residual": grads["out"]}

    def tangent(self, xp: Namespace, options: DropoutOptions, known: Named, tangents: Named) -> Named:
        y = known["out"]
        # In the compute type, so that the sum for a broadcast operand's gradient is too.
        dtype = y.dtype if tangents.keys() == {"x"} else xp.compute_type(y)
        wide = {name: xp.spread(xp.cast(tangent, dtype), y) for name, tangent in tangents.items()}
        terms = [wide.pop("residual")] if "residual" in wide else []
        if wide:
            first, *others = wide.values()
            seed = {name: known[name] for name in known if name not in (*self.linear, *self.results)}
            terms.append(xp.run(self, options._replace(with_bits=False), x=sum(others, first), **seed)["out"])
        return {"out": xp.cast(sum(terms[1:], terms[0]), y.dtype)}

    def batched(self, options: DropoutOptions, size: int) -> DropoutOptions:
        return options._replace(box=options.box.batched())

    def split_axes(self, options: DropoutOptions, rank: int) -> Sequence[int]:
        return range(rank)

    def resized(self, options: DropoutOptions, shape: Shape) -> DropoutOptions:
        return options._replace(box=options.box.resized(shape))


class ApplyMask(Definition):
    """It is its own derivative. Only NumPy's `accumulate=True` brings a `residual`, which is `out`."""

    name, options_type = "apply_mask", MaskOptions
    operands, packed, linear = ("x", "bits", "residual"), ("bits",), ("x",)
    is_batched = True

    def describe(self, options: MaskOptions, x: ArrayInfo, **_: ArrayInfo) -> Results:
        return {"out": Result(x.shape, x.dtype, like="x")}

    def formula(self, xp: Namespace, options: MaskOptions, x: Array, bits: Array) -> Named:
        return {"out": apply_mask(xp, x, xp.unpack(bits, options.mask_shape), options.p)}

    def saves(self, options: MaskOptions, needs: Needs) -> Saves:
        return options, ("bits",)

    def gradient(self, options: MaskOptions, needs: Needs) -> Gradient:
        return Gradient(self, options, ("x",), {"x": "out"})

    def tangent(self, xp: Namespace, options: MaskOptions, known: Named, tangents: Named) -> Named:
        return xp.run(self, options, x=tangents["x"], bits=known["bits"])

    def batched(self, options: MaskOptions, size: int) -> MaskOptions:
        return MaskOptions((1, *options.mask_shape), options.p)


KEEP_MASK, DROPOUT, APPLY_MASK = KeepMask(), Dropout(), ApplyMask()
