"""The checks and kernels of the operators on graphs.

Graph attention is `edge_sum` of the dropout of a segment softmax. `edge_sum` and `edge_dot` are one another's
gradients. No kernel follows an index that is out of range: that element gives 0, and that edge is ignored.
"""

from typing import Any, NamedTuple

from keepbit._contract.arrays import ArrayInfo, Shape, check_float, check_integers, compute_type
from keepbit._contract.kernel import Kernel, Result
from keepbit._contract.scalars import check_flag, check_integer, check_probability


class SegmentOptions(NamedTuple):
    segments: int


class EdgeOptions(NamedTuple):
    num_targets: int
    negative_slope: float = 1.0  # of the leaky ReLU in a graph attention layer's scores


def check_count(name: str, value: Any) -> int:
    count = check_integer(name, value, "an int or None")
    if count < 0:
        raise ValueError(f"{name} is {count}; it must be 0 or more")
    return count


def check_segments(
    x: ArrayInfo, index: ArrayInfo | None, offsets: ArrayInfo | None, num_segments: Any
) -> int | None:
    """Return the number of segments, unless only `index`'s values tell it."""
    check_float("x", x.dtype)
    if len(x.shape) == 0:
        raise ValueError("x has no axes; it needs one element along axis 0 for each index")
    count = None if num_segments is None else check_count("num_segments", num_segments)
    if index is not None and offsets is None:
        check_integers("index", index)
        if tuple(index.shape) != tuple(x.shape[:1]):
            raise ValueError(
                f"index has shape {tuple(index.shape)}; it must be ({x.shape[0]},), as x's axis 0 is"
            )
        return count
    if offsets is None or index is not None:
        raise ValueError(
            f"index and offsets are both {'None' if index is None else 'given'}; pass one of them"
        )
    check_integers("offsets", offsets)
    if (
        len(offsets.shape) != 1
        or offsets.shape[0] == 0
        or (count is not None and offsets.shape[0] != count + 1)
    ):
        wanted = "(segments + 1,)" if count is None else f"({count + 1},), for num_segments={count}"
        raise ValueError(f"offsets has shape {tuple(offsets.shape)}; it must be {wanted}")
    return offsets.shape[0] - 1


def check_graph_attention(
    scores: ArrayInfo, values: ArrayInfo, edges: ArrayInfo, num_targets: Any, dropout_p: Any, training: Any
) -> tuple[int, float]:
    """Return the number of targets, and the chance to drop."""
    check_float("scores", scores.dtype)
    check_float("values", values.dtype)
    check_integers("edges", edges)
    if len(edges.shape) != 2 or edges.shape[0] != 2:
        raise ValueError(f"edges has shape {tuple(edges.shape)}; it must be (2, E), with the sources first")
    if len(values.shape) != 3:
        raise ValueError(f"values has shape {tuple(values.shape)}; it must be (sources, H, C)")
    if tuple(scores.shape) != (wanted := (edges.shape[1], values.shape[1])):
        raise ValueError(
            f"scores has shape {tuple(scores.shape)}; it must be {wanted}: (E, H), for edges and values"
        )
    p = check_probability("dropout_p", dropout_p)
    count = values.shape[0] if num_targets is None else check_count("num_targets", num_targets)
    return count, p if check_flag("training", training) else 0.0


# These two read an array's values, so they are for where the host can see those.


def check_in_range(name: str, lowest: int, highest: int, count: int | None) -> None:
    if lowest < 0 or (count is not None and highest >= count):
        wanted = "0 or more" if count is None else f"0 or more, and below {count}"
        raise ValueError(f"{name} holds {lowest if lowest < 0 else highest}; each must be {wanted}")


def check_offsets(offsets: Any, elements: int) -> None:
    if (first := int(offsets[0])) != 0 or int(offsets[-1]) != elements:
        raise ValueError(f"offsets runs from {first} to {int(offsets[-1])}; it must run from 0 to {elements}")
    if (offsets[1:] < offsets[:-1]).any():
        raise ValueError("offsets falls somewhere; each must be at least the one before")


def is_sparse_numbering(highest: int, elements: int) -> bool:
    """Whether a table with a row for each segment would dwarf the data."""
    return highest > 4 * elements + 2**16


def softmax_for_sums(num_targets: int, values: Shape) -> SegmentOptions:
    """Rows with no channels need no weights, and so no table of the targets, however many those are."""
    return SegmentOptions(0 if 0 in values[2:] else num_targets)


def gains_by_copy(strides: Shape, item_size: int) -> bool:
    """Whether to make nodes' rows contiguous. Channels that lie apart are slow, but a broadcast must stay."""
    return strides[-1] != item_size and 0 not in strides


def _graph_kernel(name: str, operands: tuple[str, ...], describe: Any) -> Kernel:
    """Indices are int32 or int64. They and the nodes' rows have any strides, and the rest is contiguous.

    A softmax may write its result over one of its operands.
    """
    return Kernel(
        "graph",
        name,
        operands,
        ("out",),
        lambda *given, **named: {"out": describe(*given, **named)},
        tuple(name for name in operands if name in ("x", "dy", "y", "weights", "att")),
    )


SEGMENT_SOFTMAX = _graph_kernel(
    "segment_softmax", ("x", "index"), lambda _, x, index: Result(x.shape, x.dtype)
)
SEGMENT_SOFTMAX_BACKWARD = _graph_kernel(
    "segment_softmax_backward", ("dy", "y", "index"), lambda _, dy, y, index: Result(y.shape, y.dtype)
)
# For each target, the sum over its edges of `weights[edge] * values[source]`. A weight of 0 hides its value.
# With `queries`, the term is the weight times leaky ReLU's slope at `queries[target] + values[source]`.
# `weights` is (E, H), in the compute type.
EDGE_SUM = _graph_kernel(
    "edge_sum",
    ("values", "weights", "sources", "targets", "queries"),
    lambda options, values, **_: Result((options.num_targets, *values.shape[1:]), values.dtype),
)
# For each edge and head, `queries[target] . values[source]`. With `att`, which is (H, C), it is
# `att . leaky_relu(queries[target] + values[source])`.
EDGE_DOT = _graph_kernel(
    "edge_dot",
    ("values", "queries", "sources", "targets", "att"),
    lambda _, values, sources, **others: Result(
        (*sources.shape, values.shape[1]), compute_type(values.dtype)
    ),
)
