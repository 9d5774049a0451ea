"""The cases of the operators on graphs, and their judges."""

import numpy as np

from tests.cases.case import Array, Case
from tests.cases.judges import assert_within, unit
from tests.reference import FLOATS, compute_type, graph


def segment_case(
    shape, segments, dtype="float32", layout="contiguous", fill="normal", index="int64", **options
):
    return Case(
        x=Array(shape, dtype, layout, fill), index=Array(shape[:1], index, layout, range(segments)), **options
    )


SEGMENT_SOFTMAX = [
    *(segment_case((50, columns), 7, quick=columns == 5) for columns in (1, 3, 4, 5, 8, 16, 29)),
    *(segment_case(shape, 5, quick=True) for shape in [(0, 3), (9, 0), (9,), (9, 2, 3)]),
    *(segment_case((60, 13), 9, dtype, fill="minus_inf", quick=dtype == "bfloat16") for dtype in FLOATS),
    *(segment_case((60, 5), 30, fill=fill, num_segments=40, quick=True) for fill in ("rare_nan", "wide")),
    *(segment_case((40, 4), 6, index=dtype) for dtype in ("int32", "uint8", "int16")),
    *(
        segment_case((40, 4), 6, layout=layout)
        for layout in ("transposed", "strided", "reversed", "broadcast")
    ),
    *(segment_case((70_000, 4), segments) for segments in (1, 900)),
    segment_case((30, 2), 2**50, quick=True),
]


class GraphCase(Case):
    def poison(self, arguments, rng):
        """A source that no visible edge leads from may hold anything."""
        edges = np.stack([arguments.pop("sources"), arguments.pop("targets")])
        if self.recipe["values"].layout == "contiguous":
            is_used = np.zeros(arguments["values"].shape[:2], bool)
            np.logical_or.at(is_used, edges[0], arguments["scores"] != -np.inf)
            arguments["values"][~is_used] = np.nan
        return arguments | {"edges": edges}


def graph_case(
    edges,
    nodes,
    heads=2,
    channels=8,
    dtype="float32",
    layout="contiguous",
    hubs=None,
    index="int64",
    **options,
):
    """The edges lead to the first `hubs` nodes alone."""
    return GraphCase(
        scores=Array((edges, heads), dtype, layout, "minus_inf"),
        values=Array((nodes, heads, channels), dtype, layout),
        sources=Array((edges,), index, fill=range(max(nodes, 1))),
        targets=Array((edges,), index, fill=range(max(hubs or options.get("num_targets", nodes), 1))),
        **options,
    )


DROP = {"dropout_p": 0.6, "seed": 9}
GRAPH_ATTENTION = [
    *(graph_case(90, 20, 3, channels, quick=channels == 5, **DROP) for channels in (1, 3, 5, 8, 32, 45)),
    *(graph_case(90, 20, heads, 1) for heads in (1, 29)),
    *(graph_case(90, 20, 2, 29, dtype, quick=dtype == "bfloat16", **DROP) for dtype in FLOATS),
    *(graph_case(40, 9, 3, 191, dtype, **DROP) for dtype in FLOATS),  # a run of each width
    *(
        graph_case(*sizes, quick=True, **DROP)
        for sizes in [(0, 4), (0, 0), (9, 4, 0), (9, 4, 2, 0), (5, 40), (50, 1)]
    ),
    *(graph_case(90, 20, num_targets=count, quick=True) for count in (3, 500)),
    *(
        graph_case(90, 20, heads, channels, layout=layout, index="int32")
        for layout in ("transposed", "padded", "reversed", "strided", "broadcast")
        for heads, channels in [(2, 8), (9, 1)]
    ),
    graph_case(90, 20, dropout_p=1.0, seed=1, index="uint8", quick=True),
    # Many chunks: of one hub, of a few, of many targets, and of targets with no edges.
    *(graph_case(9000, 700, 8, 16, hubs=hubs, **DROP) for hubs in (1, 5, 700)),
    graph_case(40, 7000, 8, 16),
    graph_case(70_000, 50, 1, 2, **DROP),
]


def check_hub(softmax, attention, dtype, rows=((1, 1), (2, 5))):
    """Sums of 100,000 equal terms, which round the same way at each step. The two functions are `front`'s."""
    count = 100_000

    def check(actual, exact):
        exact = np.broadcast_to(exact, actual.shape).astype(float)
        assert_within(actual, exact, 16 * unit(np.abs(exact), np.dtype(dtype)))

    x, index = np.full((count, 1), -2.25, dtype), np.zeros(count, np.int32)
    x[0] = 0
    y, backward = softmax(x=x, index=index)
    check(y[0], 1 / (1 + (count - 1) * np.exp(-2.25)))
    dy = np.full_like(y, 0.75)
    dy[0] = 0
    check(backward(dy)[0][0], -0.75 * float(y[0, 0]) * (1 - float(y[0, 0])))
    for heads, channels in rows:
        scores, values = np.zeros((count, heads), dtype), np.ones((1, heads, channels), dtype)
        out, backward = attention(scores=scores, values=values, edges=np.stack([index, index]))
        check(out, 1)
        check(backward(np.ones_like(out))[1], 1)


def _check(actual, exact, like, size, computed_as=None):
    """Within 16 roundings of the terms' `size`, and one of the result."""
    assert (actual.shape, actual.dtype) == (exact.shape, like.dtype)
    bound = 16 * unit(
        size, np.dtype(compute_type((like if computed_as is None else computed_as).dtype))
    ) + unit(np.abs(exact), like.dtype)
    assert_within(actual, exact, np.where(exact == 0, np.where(size == 0, 0, bound), bound))


def _largest(array):
    return np.max(np.abs(array.astype(float)), where=np.isfinite(array.astype(float)), initial=0)


def check_segment_softmax(y, arguments):
    exact = graph.segment_softmax(arguments["x"], arguments["index"])
    _check(y, exact, arguments["x"], np.where(arguments["x"] == -np.inf, 0, _largest(exact)))


def check_segment_softmax_backward(dx, dy, y, arguments):
    exact = graph.segment_softmax_backward(dy, y, arguments["index"])
    _check(dx, exact, y, np.abs(y.astype(float)) * _largest(dy))


def check_graph_attention(out, arguments, slack=1):
    sizes = graph.graph_attention(**arguments | {"values": np.abs(arguments["values"])})
    _check(out, graph.graph_attention(**arguments), arguments["values"], slack * sizes)


def check_graph_attention_backward(gradients, dy, arguments, slack=1):
    (dscores, dvalues), scores, values = gradients, arguments["scores"], arguments["values"]
    exact = graph.graph_attention(**arguments, dy=dy)
    weights = graph.segment_softmax(scores, arguments["edges"][1])
    dots = (
        _largest(dy)
        * _largest(values)
        * values.shape[-1] ** 0.5
        / max(1 - arguments.get("dropout_p", 0), 0.1)
    )
    _check(
        dscores, exact[0], scores, slack * weights * dots, min(scores, values, key=lambda each: each.itemsize)
    )
    _check(dvalues, exact[1], values, slack * graph.graph_attention(**arguments, dy=np.abs(dy))[1])
