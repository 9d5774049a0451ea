"""Masked softmax's cases, for the plain and the log form. Every hidden `x` is NaN or infinite."""

import numpy as np

from tests import reference
from tests.cases.case import LAYOUTS, Array, Case, mask, poisoned
from tests.reference import FLOATS

INTEGERS = ("int8", "uint8", "int16", "int32", "int64")


class SoftmaxCase(Case):
    def poison(self, arguments, rng):
        masks = {name: arguments[name] for name in arguments.keys() - {"x", "bias", "scale", "temperature"}}
        x = arguments["x"]
        hidden = ~reference.visible(x.shape, **masks)
        if "bias" in arguments:
            hidden |= arguments["bias"] == -float("inf")
        return {**arguments, "x": poisoned(x, hidden, rng, self.recipe["x"].layout)}


def lengths(shape, keys, dtype="int64", layout="contiguous"):
    """From below 0 to beyond the row's end."""
    return Array(shape, dtype, layout, range(0 if dtype.startswith("u") else -1, keys + 3))


def _softmax(shape, dtype="float32", layout="contiguous", fill="normal", **options):
    return SoftmaxCase(x=Array(shape, dtype, layout, fill), **options)


def _every_option(shape, dtype="float32", layout="contiguous", **options):
    keys = shape[options.get("axis", -1)]
    return _softmax(
        shape,
        dtype,
        layout,
        where=mask(shape),
        lengths=lengths(shape[1:2] if options.get("axis") == 0 else shape[:1], keys),
        bias=Array(shape[1:], dtype, fill="minus_inf"),
        scale=0.37,
        temperature=1.7,
        **options,
    )


def extreme_rows(dtype, size):
    """Logits from `-size` to `size`: spread out, at the two ends, close together, and all low."""
    rows = np.random.default_rng(0).uniform(-1, 1, (4, 19))
    rows[1], rows[2], rows[3] = np.sign(rows[1]), 1 - abs(rows[2]) / 300, -abs(rows[3])
    return (rows * size).astype(dtype)


# The type, the largest logit, and a temperature: the gap or `1 / temperature` lies outside the type.
EXTREMES = [
    *(("float32", 3e38, temperature) for temperature in (1.0, 2.5, 1e36, 3e38, 1e41, 1e300, 1e-45)),
    *(("float32", 1e-37, temperature) for temperature in (1e-38, 1e-40, 1e-70)),
    ("float32", 1e-44, 1e-45),
    ("float32", 1e-44, 1e-80),
    ("float32", 1e-3, 1e-40),
    ("bfloat16", 3e38, 1e38),
    ("float16", 1e-5, 1e-40),
    *(("float64", 1.7e308, temperature) for temperature in (2.5, 1e307, 1.7e308)),
    ("float64", 1e-307, 5e-309),
    ("float64", 1e-322, 5e-324),
]

SCORES = (2, 3, 5, 37)
ROW_LENGTHS = (1, 2, 6, 7, 8, 9, 16, 23, 24, 25, 31, 32, 33, 64, 127, 129, 513, 2049)
BANDS = [
    (19, 19, True, None),
    (7, 40, "upper_left", None),
    (7, 40, "lower_right", None),
    (40, 7, "lower_right", None),
    (40, 40, False, (3, 5)),
    (9, 70, "lower_right", (34, None)),
    (40, 7, "upper_left", (2, 9)),
    (70, 70, False, (None, 2)),
    (70, 70, False, (0, None)),
    (5, 5, False, (0, 0)),
    (5, 5, False, (None, None)),
    (33, 33, False, (2**70, 2**62 - 1)),
    (130, 130, True, (40, 0)),
]

SOFTMAX = [
    *(_softmax((9, 19), scale=1e-7, axis=axis, quick=True) for axis in (-1, 0)),  # tiny gradients
    _softmax((30, 19), "float64", fill="wide", quick=True),  # whose small results the bound can see
    *(_softmax((11, keys), quick=keys in (1, 33)) for keys in ROW_LENGTHS),
    *(_softmax((11, keys), where=mask((11, keys)), quick=keys in (6, 129, 2049)) for keys in ROW_LENGTHS),
    *(_softmax(shape, where=mask(shape)) for shape in [(2, 50257), (1, 270_001), (9001, 6), (700, 130)]),
    *(_softmax(shape, quick=True) for shape in [(19,), (0, 5), (5, 0)]),
    *(_softmax(SCORES, t, where=mask((2, 1, 1, 37)), quick=True) for t in FLOATS),
    *(_softmax((9, 40), t, fill="wide") for t in FLOATS),
    *(_softmax(SCORES, where=mask(shape)) for shape in [(), (1,), (37,), (1, 1, 5, 37), (2, 3, 5, 1)]),
    *(_softmax((40, keys), where=mask((40, keys), "few"), quick=True) for keys in (5, 37)),
    _softmax((3, 37), where=mask((3, 37), "none"), quick=True),
    *(_softmax(SCORES, where=Array(SCORES, t, fill="flags"), quick=t == "int32") for t in INTEGERS),
    *(_softmax(SCORES, where=mask(SCORES, layout=layout)) for layout in LAYOUTS),
    *(_softmax(SCORES, lengths=lengths(shape, 37), quick=True) for shape in [(), (2,), (2, 1, 5)]),
    *(_softmax(SCORES, lengths=lengths((2, 3, 5), 37, t, "transposed")) for t in INTEGERS),
    *(_softmax(SCORES, starts=lengths(shape, 37), quick=True) for shape in [(), (2, 1, 5)]),
    *(_softmax(SCORES, starts=lengths((2, 3), 9, t), lengths=lengths((2, 3, 5), 37)) for t in INTEGERS),
    _softmax((37, 40), starts=lengths((40,), 37), axis=0, quick=True),
    _softmax((70, 70), starts=lengths((70,), 70), causal=True, window=(20, 0), quick=True),
    *(
        _softmax(SCORES, where=Array(s, "bit", fill="most"), quick=True)
        for s in [SCORES, (37,), (2, 3, 5, 1)]
    ),
    *(_softmax((11, keys), where=Array((11, keys), "bit", fill="most")) for keys in ROW_LENGTHS),
    _softmax((37, 40), where=Array((37, 40), "bit", fill="most"), axis=0, quick=True),
    _softmax((50, 6), lengths=lengths((50,), 6)),
    *(
        _softmax((2, queries, keys), causal=causal, window=window, quick=i < 6)
        for i, (queries, keys, causal, window) in enumerate(BANDS)
    ),
    *(
        _softmax(SCORES, bias=Array(shape))
        for shape in [(), (37,), (5, 1), (3, 5, 37), (2, 1, 1, 37), SCORES]
    ),
    *(
        _softmax(SCORES, x, bias=Array((5, 37), bias, "transposed", "minus_inf"), quick=x == "bfloat16")
        for x, bias in zip(FLOATS, ("bfloat16", "float32", "float64", "float16"), strict=True)
    ),
    *(_softmax((40, keys), fill=fill, quick=True) for keys in (3, 37) for fill in ("minus_inf", "rare_nan")),
    _softmax((37, 40), fill="rare_nan", where=mask((37, 40)), axis=0, quick=True),
    *(_softmax((9, 40), scale=scale) for scale in (1e-3, 0.125, 11.3)),
    *(_softmax((9, 40), temperature=t, scale=0.3, quick=t == 1e-4) for t in (1e-4, 0.1, 10.0, 1e6)),
    *(
        _softmax(shape, where=mask(shape), axis=axis, quick=i < 3)
        for i, (shape, axis) in enumerate(
            [((37, 5), 0), ((2, 21, 5, 7), 1), ((3, 4, 5), -2), ((2100, 3), 0), ((1, 40), 0), ((300, 300), 0)]
        )
    ),
    *(_softmax((2, 9, inner), where=mask((2, 9, 1)), axis=1) for inner in (1, 15, 16, 17, 32, 33, 63, 65)),
    *(_every_option((3, 35, 35), t, causal=True, window=(20, 0), quick=True) for t in FLOATS),
    *(_every_option((3, 21, 35), t, axis=1, quick=t == "float32") for t in FLOATS),
    *(_every_option((3, 6, 6), t, causal=True) for t in FLOATS),
    *(_every_option(SCORES, layout=name, causal="lower_right", quick=name == "strided") for name in LAYOUTS),
    *(_every_option((21, 3, 5, 7), layout=layout, axis=axis) for layout in LAYOUTS for axis in (0, 1)),
]
