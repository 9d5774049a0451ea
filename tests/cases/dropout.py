"""Dropout's cases. No value is subnormal, since some hosts flush those."""

from keepbit import Shard
from tests.cases.case import LAYOUTS, Array, Case, mask
from tests.reference import FLOATS

# (seed, p, first index, the next 64 elements' bytes). These never change.
KNOWN_MASKS = [
    (0, 0.5, 0, "d5 d2 87 d1 e6 cc 83 93"),
    (0, 0.1, 0, "df ff bf ff fe fc ff fb"),
    (42, 0.1, 0, "ff ef bd fe f7 ff ff ff"),
    (42, 0.9, 0, "0c 40 00 04 00 00 00 a0"),
    (2**64 - 1, 0.3, 0, "46 6d bf fa e7 f2 84 fd"),
    (42, 0.1, 2**32, "ff bf fb ff ff 7f fc ff"),
    (42, 0.1, 2**37 - 32, "ff f3 9f ff 7f ff f5 7f"),
    (42, 0.1, 2**40, "ff ff ff ff 7f ff c2 dd"),
]

SHARED = [
    ((4, 5, 37), 0),
    ((4, 5, 37), 1),
    ((4, 5, 37), -1),
    ((4, 5, 37), (0, 2)),
    ((4, 5, 37), (0, 1, 2)),
    ((3, 40, 6, 7), (2, 3)),
    ((70, 3, 2), (1, -1)),
    ((9, 3), 0),
    ((2, 3, 4, 5, 33), (3, 1)),
]

# (box, whole, start, shared axes)
BOXES = [
    ((100,), (1000,), (37,), ()),
    ((5, 16), (9, 67), (3, 29), ()),
    ((3, 300), (7, 1001), (4, 701), ()),
    ((200,), (2**40,), (2**37 - 77,), ()),
    ((3, 2, 45), (2**21, 2**20 + 1, 2**21 - 1), (2**21 - 3, 12345, 999), ()),
    ((4, 3, 21), (8, 6, 50), (2, 1, 13), (1,)),
    ((4, 64), (16, 64), (5, 0), ()),
    ((70, 1), (70, 9), (0, 8), ()),
    ((90,), (2**63 - 1,), (2**63 - 91,), ()),
    ((6, 35), (2**16, 2**17 + 1), (2**15 - 3, 2**17 - 40), ()),
    ((4, 3, 21), (8, 6, 50), (2, 1, 13), (0, 2)),
    ((0, 5), (4, 9), (4, 2), ()),
]

# (shape, options, quick): what chooses the mask, whatever the data.
MASKS = [
    *(((size,), {}, size in (1, 33, 1001)) for size in (1, 7, 31, 32, 33, 255, 257, 1001, 4097, 16385)),
    *((shape, {}, True) for shape in [(), (0,), (3, 0), (37, 7)]),
    ((270_001,), {}, False),
    ((2, 1, 3, 1, 2, 2, 3, 5), {}, False),
    *(((333,), {"p": p}, True) for p in (0.0, 0.5, 1.0)),
    *(((2051,), {"p": p}, False) for p in (0.25, 1 / 3, 0.9, 0.999, 1e-3, 2.0**-70, 1 - 2.0**-53)),
    *(((333,), {"seed": seed}, seed in (1, -1)) for seed in (0, 1, -1, 2**32, 2**63, -(2**63), 2**64 - 1)),
    *((shape, {"shared_axes": axes}, i < 5) for i, (shape, axes) in enumerate(SHARED)),
    *(
        (box, {"shard": Shard(whole, start), "shared_axes": axes}, i < 6)
        for i, (box, whole, start, axes) in enumerate(BOXES)
    ),
]


def _dropout(x, quick=False, **options):
    return Case(x=x, quick=quick, **{"p": 0.3, "seed": 42, **options})


KEEP_MASK = [
    Case(shape=shape, quick=quick, **{"p": 0.3, "seed": 42, **options}) for shape, options, quick in MASKS
]

TINY = Array((2001,), fill="tiny")  # a small value or gradient must not be taken for 0

DROPOUT = [
    _dropout(TINY, quick=True),
    *(_dropout(Array(shape), quick, **options) for shape, options, quick in MASKS),
    *(
        _dropout(Array((1001,), dtype, fill="edges"), quick=p == 0.1, p=p)
        for dtype in FLOATS
        for p in (0.0, 0.1, 1.0)
    ),
    *(_dropout(Array((3, 5, 4, 9), layout=layout), quick=True) for layout in LAYOUTS),
    *(_dropout(Array((3, 35, 19), dtype, layout)) for dtype in FLOATS for layout in ("columns", "strided")),
    *(
        _dropout(Array(shape, layout="transposed"))
        for shape in [(7, 9), (8, 16), (15, 17), (32, 32), (31, 33), (100, 3), (3, 100), (515, 530)]
    ),
    *(_dropout(Array((2, size, 7, 9), layout="channels_last")) for size in (3, 8, 17, 32, 70)),
    *(_dropout(Array((2, 3, 17, size), layout="heads_inside")) for size in (4, 24, 64)),
    *(
        _dropout(Array((3, 40, 6, 7), layout=layout), shared_axes=axes)
        for layout in ("channels_last", "transposed", "padded")
        for axes in [(2, 3), 0, 1]
    ),
    _dropout(Array((33, 40), "bfloat16", "transposed"), shard=Shard((2**30, 101), (2**29 + 1, 13))),
    _dropout(Array((300, 3, 301)), shared_axes=1),
    _dropout(Array((1100, 257)), shard=Shard((2000, 1031), (11, 515))),
    _dropout(Array((40,), fill="edges"), quick=True, training=False),
]


def _dropout_add(shape, residual, bias=None, dtype="float32", layout="contiguous", **options):
    return _dropout(Array(shape, dtype, layout), residual=residual, bias=bias, **options)


DROPOUT_ADD = [
    _dropout(TINY, residual=TINY, quick=True),
    *(_dropout_add((5, 37), Array((5, 37), t), Array((37,), t), t, quick=True) for t in FLOATS),
    *(_dropout_add((5, 37), Array((5, 37), t), dtype=t, quick=t == "float32") for t in FLOATS),
    *(
        _dropout_add((5, 37), Array((5, 37), residual), bias and Array((37,), bias), x, quick=i < 2)
        for i, (x, residual, bias) in enumerate(
            [
                ("bfloat16", "float32", None),
                ("float16", "bfloat16", "float16"),
                ("float32", "float16", "bfloat16"),
                ("float32", "float32", "float64"),
                ("float16", "float64", None),
                ("float64", "bfloat16", "float32"),
            ]
        )
    ),
    *(
        _dropout_add((3, 4, 35), Array(residual), Array(bias), quick=i < 2)
        for i, (residual, bias) in enumerate(
            [((4, 1), ()), ((3, 1, 35), (1, 4, 1)), ((), (3, 4, 35)), ((35,), (3, 1, 1))]
        )
    ),
    *(_dropout_add((3, 9, 35), Array((3, 9, 35)), Array((35,)), layout=layout) for layout in LAYOUTS),
    *(_dropout_add((3, 9, 35), Array((3, 9, 35), layout=layout)) for layout in LAYOUTS),
    *(
        _dropout(Array((301,), fill="edges"), residual=Array((301,), fill="edges"), p=p, quick=True)
        for p in (0.0, 0.3, 1.0)
    ),
    *(_dropout_add(shape, Array(shape), Array(())) for shape in [(), (0,), (3, 0)]),
    *(_dropout_add(shape, Array(shape), Array(shape[-1:])) for shape in [(1000, 3), (350, 769)]),
    _dropout_add((4, 5, 37), Array((4, 5, 37)), Array((37,)), shared_axes=1, quick=True),
    _dropout_add((4, 5, 37), Array((4, 5, 37)), shared_axes=(1, 2)),
    _dropout_add((5, 16), Array((5, 16)), Array((16,)), shard=Shard((9, 67), (3, 29)), quick=True),
    _dropout_add((5, 37), Array((5, 37)), Array((37,)), training=False, quick=True),
]

# `keep` is a bool array here; run each case with it packed into a BitMask too.
APPLY_MASK = [
    Case(x=TINY, keep=mask(TINY.shape), p=0.3, quick=True),
    *(Case(x=Array((1001,), t, fill="edges"), keep=mask((1001,)), p=0.1, quick=True) for t in FLOATS),
    *(
        Case(x=Array((4, 5, 37)), keep=mask(shape), p=0.3, quick=True)
        for shape in [(1, 5, 37), (4, 1, 37), (4, 5, 1), (1, 5, 1), (1, 1, 1)]
    ),
    *(Case(x=Array((3, 35, 19), layout=layout), keep=mask((3, 35, 19)), p=0.3) for layout in LAYOUTS),
    *(Case(x=Array((3, 35, 19)), keep=mask((3, 35, 19), layout=layout), p=0.5) for layout in LAYOUTS),
    *(Case(x=Array((70,), fill="edges"), keep=mask((70,)), p=p, quick=True) for p in (0.0, 1.0)),
    *(Case(x=Array(shape), keep=mask(shape), p=0.3) for shape in [(), (0,), (3, 0), (270_001,)]),
    Case(x=Array((70,), fill="edges"), keep=None, p=0.3, quick=True),
]
