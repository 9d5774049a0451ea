"""Attention's cases. Keys and values that no query of their group sees are NaN or infinite."""

import numpy as np

from keepbit import Shard
from tests import reference
from tests.cases.case import LAYOUTS, Array, Case, mask, poisoned
from tests.cases.softmax import BANDS, lengths
from tests.reference import FLOATS


class AttentionCase(Case):
    def poison(self, arguments, rng):
        q, k, v = (arguments[name] for name in "qkv")
        batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        scores = (*batch, *q.shape[-3:-1], k.shape[-2])
        if 0 in scores:
            return arguments
        masks = {name: arguments[name] for name in arguments.keys() & VISIBILITY}
        shown = reference.visible(scores, **masks)
        if "bias" in arguments:
            shown &= arguments["bias"] != -np.inf
        seen = shown.reshape(*batch, *k.shape[-3:-2], -1, k.shape[-2]).any(-2)
        for name in "kv":
            unseen = reference.sum_to_shape(seen, arguments[name].shape[:-1]) == 0
            arguments[name] = poisoned(arguments[name], unseen[..., None], rng, self.recipe[name].layout)
        return arguments


VISIBILITY = {"where", "lengths", "starts", "causal", "window", "shard"}
DROP = {"dropout_p": 0.3, "seed": 42}


def attention_case(
    queries,
    keys,
    *,
    heads=(2, 2),
    groups=None,
    sizes=(16, 16),
    dtype="float32",
    layout="contiguous",
    **options,
):
    """`heads` and `groups` are the leading axes of `q` and of `k` and `v`; `sizes` is (D, E)."""
    groups = heads if groups is None else groups
    return AttentionCase(
        q=Array((*heads, queries, sizes[0]), dtype, layout),
        k=Array((*groups, keys, sizes[0]), dtype, layout),
        v=Array((*groups, keys, sizes[1]), dtype, layout),
        **options,
    )


def _with_and_without_dropout(queries, keys, quick=False, **options):
    yield attention_case(queries, keys, **options)
    yield attention_case(queries, keys, quick=quick, **options, **DROP)


def _packed(tokens, **options):
    starts, ends = (Array((1, tokens), "int32", fill=f"document_{side}") for side in ("starts", "ends"))
    return attention_case(tokens, tokens, heads=(4,), groups=(2,), starts=starts, lengths=ends, **options)


def sized_logits(queries, fill, keys=50, size=64, dtype="float32", **options):
    """The logits go with the square of the `fill`: from 1e-8 for "tiny" to 1e8 for "huge"."""
    q, k = (Array((2, rows, size), dtype, fill=fill) for rows in (queries, keys))
    return AttentionCase(q=q, k=k, v=Array((2, keys, size), dtype), **options)


def _every_extra(dtype, **options):
    starts, sinks = lengths((2, 1, 21), 20), Array((4,), dtype)
    return _every_option(dtype, starts=starts, softcap=2.5, sinks=sinks, return_lse=True, **options)


def _every_option(dtype="float32", layout="contiguous", **options):
    return attention_case(
        21,
        45,
        heads=(2, 4),
        groups=(2, 2),
        sizes=(20, 9),
        dtype=dtype,
        layout=layout,
        where=mask((2, 1, 21, 45), layout=layout),
        lengths=Array((2,), "int32", fill=range(30, 45)),
        bias=Array((4, 21, 45), dtype, layout, "minus_inf"),
        causal="lower_right",
        window=(30, None),
        scale=0.3,
        **DROP,
        **options,
    )


# Queries and keys on both sides of the edges of row blocks, key tiles and mask words.
TILE_EDGES = [
    *[(1, 1), (2, 15), (3, 16), (4, 17), (5, 31), (6, 32), (7, 33), (47, 127), (48, 128), (49, 129)],
    *[(63, 65), (64, 64), (65, 63), (95, 255), (96, 256), (97, 257), (197, 197), (479, 40), (481, 513)],
]
BIAS_SHAPES = [
    (),
    (37,),
    (19, 1),
    (19, 37),
    (3, 1, 1),
    (3, 19, 37),
    (2, 1, 1, 37),
    (2, 1, 19, 37),
    (2, 3, 19, 37),
]

# (whole scores, start) for a box of (2, 2, 19, 37)
BOXES = [
    ((5, 4, 50, 37), (3, 1, 13, 0)),
    ((2**20, 2**10, 2**10, 37), (2**20 - 2, 77, 1000, 0)),
    ((2, 2, 37, 37), (0, 0, 18, 0)),
]

ATTENTION = [
    *(
        case
        for queries, keys in TILE_EDGES
        for case in _with_and_without_dropout(queries, keys, heads=(1, 2), quick=keys in (1, 33, 65))
    ),
    *(attention_case(19, 37, heads=(1, 2), dtype=t, quick=True, **DROP) for t in FLOATS),
    *(
        attention_case(19, 37, heads=(1, 1), sizes=sizes, quick=sizes == (5, 19), **DROP)
        for sizes in [(1, 1), (5, 19), (17, 7), (32, 48), (64, 64), (80, 33), (130, 128), (512, 3)]
    ),
    *(
        attention_case(11, 37, heads=heads, groups=groups, quick=i < 3, **DROP)
        for i, (heads, groups) in enumerate(
            [
                ((), ()),
                ((2, 4), (2, 2)),
                ((2, 2), (1, 1)),
                ((6,), (3,)),
                ((1, 2), (3, 2)),
                ((2, 1, 4), (1, 3, 2)),
            ]
        )
    ),
    AttentionCase(q=Array((1, 2, 7, 8)), k=Array((1, 2, 9, 8)), v=Array((3, 2, 9, 4)), **DROP),
    *(
        attention_case(queries, keys, heads=(1, 1), **DROP)
        for queries, keys in [(1, 5000), (3, 2100), (1000, 3)]
    ),
    # The half types sum backward's deltas from the scores, in a pass of their own past one tile.
    *(
        attention_case(queries, keys, heads=(1, 1), dtype="bfloat16", scale=1.0, dropout_p=0.9, seed=1)
        for queries, keys in [(40, 3), (3, 700), (300, 270)]
    ),
    attention_case(9, 300, dtype="float16", bias=Array((9, 300)), where=mask((2, 1, 1, 300)), **DROP),
    attention_case(1, 3000, heads=(1, 4), groups=(1, 1), lengths=Array((1,), "int64", fill=range(900, 999))),
    attention_case(600, 600, heads=(1, 1), causal=True, **DROP),
    attention_case(600, 600, heads=(1, 1), window=(70, 33), **DROP),
    attention_case(400, 530, heads=(1, 1), where=mask((1, 1, 400, 530), "blocks"), **DROP),
    *(attention_case(queries, keys, quick=True, **DROP) for queries, keys in [(0, 5), (5, 0)]),
    attention_case(5, 7, heads=(0, 2), **DROP),
    *(attention_case(5, 7, sizes=sizes, **DROP) for sizes in [(0, 4), (4, 0)]),
    *(
        case
        for i, (queries, keys, causal, window) in enumerate(BANDS)
        for case in _with_and_without_dropout(
            queries, keys, heads=(1, 2), causal=causal, window=window, quick=i in (0, 3, 4, 5)
        )
    ),
    *(
        case
        for i, where in enumerate(
            [
                mask((2, 1, 1, 37)),
                mask((2, 2, 19, 37), "few"),
                mask((37,)),
                mask((1, 2, 19, 1)),
                mask((), "none"),
                mask((1, 1, 19, 37), "blocks"),
                Array((2, 1, 19, 37), "int64", fill="flags"),
            ]
        )
        for case in _with_and_without_dropout(19, 37, where=where, quick=i < 2)
    ),
    *(
        case
        for shape in [(), (2,), (2, 1, 19)]
        for case in _with_and_without_dropout(19, 37, lengths=lengths(shape, 37), quick=len(shape) == 3)
    ),
    *(attention_case(19, 37, heads=(2, 3), bias=Array(s), quick=len(s) == 2, **DROP) for s in BIAS_SHAPES),
    *(attention_case(101, 270, bias=Array(s, fill="minus_inf")) for s in [(270,), (101, 270), (2, 101, 1)]),
    attention_case(19, 37, dtype="bfloat16", bias=Array((2, 19, 37)), quick=True, **DROP),
    attention_case(19, 37, bias=Array((2, 19, 37), "float16")),
    *(attention_case(19, 37, scale=scale, **DROP) for scale in (1e-3, 2.0)),
    *(attention_case(19, 37, dropout_p=p, seed=-1, quick=p == 1) for p in (0.1, 0.5, 0.9, 1.0)),
    attention_case(19, 37, training=False, **DROP),
    *(attention_case(19, 37, shared_axes=axes, quick=axes == (0, 1), **DROP) for axes in [0, 1, 2, (0, 1)]),
    *(attention_case(19, 37, shard=Shard(*box), quick=True, **DROP) for box in BOXES[:2]),
    attention_case(19, 37, shard=Shard(*BOXES[0]), shared_axes=1, causal="lower_right", quick=True, **DROP),
    attention_case(19, 37, shard=Shard(*BOXES[2]), causal=True, window=(9, 0), **DROP),
    attention_case(19, 37, shard=Shard(*BOXES[2]), window=(3, 4), lengths=lengths((2, 1, 19), 37)),
    *(attention_case(19, 37, starts=lengths(s, 37), quick=True, **DROP) for s in [(2,), (2, 1, 19)]),
    *(
        _packed(tokens, quick=tokens == 47, causal=causal, **DROP)
        for tokens in (47, 601)
        for causal in (False, True)
    ),
    *(
        attention_case(19, 37, where=Array(s, "bit", fill="most"), quick=True)
        for s in [(2, 2, 19, 37), (37,)]
    ),
    attention_case(101, 270, where=Array((1, 1, 101, 270), "bit", fill="blocks"), **DROP),
    *(
        attention_case(19, 37, softcap=cap, scale=2.0, quick=cap == 3, **DROP)
        for cap in (1e-3, 3, 50.0, 1e30)
    ),
    attention_case(101, 270, softcap=1.5, bias=Array((101, 270), fill="minus_inf"), **DROP),
    *(attention_case(19, keys, sinks=Array((2,)), quick=True, **DROP) for keys in (0, 37)),
    attention_case(
        101, 600, dtype="float16", heads=(1, 8), sinks=Array((8,), fill="minus_inf"), return_lse=True
    ),
    attention_case(19, 37, dtype="float16", sinks=Array((2,)), lengths=lengths((2, 1, 19), 3), quick=True),
    attention_case(19, 37, heads=(), sinks=Array((1,), "float64", fill="wide"), lengths=lengths((19,), 9)),
    *(attention_case(19, 37, return_lse=True, dropout_p=p, seed=3, quick=True) for p in (0.0, 0.3, 1.0)),
    attention_case(19, 37, bias=Array((2, 19, 1)), return_lse=True, quick=True, **DROP),
    attention_case(19, 300, bias=Array(()), sinks=Array((2,)), lengths=lengths((2, 1, 19), 300), quick=True),
    attention_case(19, 0, return_lse=True, quick=True),
    *(
        attention_case(
            19,
            37,
            shard=Shard((2, 2, 90, 90), (0, 0, 40, at)),
            return_lse=True,
            quick=at == 29,
            **band,
            **DROP,
        )
        for at in (0, 29, 53)
        for band in ({}, {"causal": True}, {"window": (12, 3)})
    ),
    # A few rows read the keys and values in place.
    *(
        attention_case(
            queries,
            700,
            heads=(2, heads),
            groups=(2, 1),
            sizes=(80, 64),
            dtype=dtype,
            layout="heads_inside",
            where=mask((2, 1, 1, 700)),
            **DROP,
        )
        for (queries, heads), dtype in zip([(1, 1), (1, 4), (3, 1), (2, 2)], FLOATS, strict=True)
    ),
    attention_case(1, 600, heads=(1, 1), causal="lower_right", window=(300, 0), softcap=2.0, return_lse=True),
    # Large logits magnify any difference between forward's rounding and backward's.
    *(
        sized_logits(queries, fill, quick=(queries, fill) in [(1, "huge"), (5, "tiny")])
        for queries in range(1, 6)
        for fill in ("tiny", "wide", "huge")
    ),
    *(sized_logits(3, fill, 600, dtype=t, **DROP) for t in FLOATS for fill in ("tiny", "wide", "huge")),
    *(sized_logits(queries, "huge", size=size) for queries in (2, 5) for size in (20, 320)),
    *(
        sized_logits(4, fill, 300, sinks=Array((2,)), bias=Array((4, 300)), return_lse=True, **cap, **DROP)
        for fill in ("tiny", "wide", "huge")
        for cap in ({}, {"softcap": 1e5})
    ),
    *(_every_extra(dtype, quick=dtype == "float32") for dtype in FLOATS),
    *(_every_option(dtype, quick=dtype == "float32") for dtype in FLOATS),
    *(_every_option(layout=name, quick=name == "heads_inside") for name in LAYOUTS if name != "contiguous"),
]
