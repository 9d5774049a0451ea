"""Hypothesis strategies for whole cases."""

from hypothesis import strategies as st

from keepbit import Shard
from tests.cases import LAYOUTS, Array
from tests.cases.attention import attention_case
from tests.cases.softmax import SoftmaxCase, lengths
from tests.reference import FLOATS

layouts = st.sampled_from(list(LAYOUTS))
floats = st.sampled_from(["float32", *FLOATS])
seeds = st.integers(-(2**63), 2**64 - 1)


def broadcasting_to(shape):
    return st.tuples(*(st.sampled_from([size, 1]) for size in shape))


def axis_sets(rank):
    return st.lists(st.integers(0, rank - 1), unique=True).map(tuple) if rank else st.just(())


@st.composite
def shapes(draw, sizes):
    """Up to four axes, of which two at most are long."""
    long = draw(st.lists(st.sampled_from(sizes), min_size=1, max_size=2))
    return tuple(draw(st.permutations(long + draw(st.lists(st.integers(1, 3), max_size=2)))))


@st.composite
def boxes(draw, whole):
    """The shape of a box inside `whole`, and its shard."""
    start = [draw(st.integers(0, size - 1)) for size in whole]
    shape = tuple(draw(st.integers(1, min(size - at, 70))) for size, at in zip(whole, start, strict=True))
    return shape, Shard(whole, start)


@st.composite
def masks(draw, shape, axis):
    """Any mix of the options that hide elements of an array of `shape`."""
    options = {}
    if draw(st.booleans()):
        dtype, fill = draw(
            st.sampled_from([("bool", "most"), ("bool", "few"), ("int16", "flags"), ("bit", "most")])
        )
        options["where"] = Array(draw(broadcasting_to(shape)), dtype, draw(layouts), fill)
    for name in draw(st.sampled_from([(), (), ("lengths",), ("starts",), ("lengths", "starts")])):
        others = (*shape[:axis], *shape[axis + 1 :])[: draw(st.integers(0, len(shape)))]
        dtype = draw(st.sampled_from(["int32", "int64"]))
        options[name] = lengths(draw(broadcasting_to(others)), shape[axis], dtype, draw(layouts))
    if draw(st.booleans()):
        trailing = draw(broadcasting_to(shape[draw(st.integers(0, len(shape))) :]))
        fill = draw(st.sampled_from(["normal", "minus_inf"]))
        options["bias"] = Array(trailing, draw(floats), draw(layouts), fill)
    if axis == len(shape) - 1 > 0 and draw(st.booleans()):
        square = [False, True] if shape[-1] == shape[-2] else []
        side = st.none() | st.integers(0, shape[-1])
        options["causal"] = draw(st.sampled_from([*square, "upper_left", "lower_right"]))
        options["window"] = draw(st.none() | st.tuples(side, side))
    return options


@st.composite
def softmax_cases(draw):
    shape = draw(shapes([1, 2, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 63, 64, 65, 130]))
    axis = draw(st.sampled_from([len(shape) - 1, *range(len(shape))]))
    x = Array(shape, draw(floats), draw(layouts), draw(st.sampled_from(["normal", "wide", "minus_inf"])))
    scale, temperature = (draw(st.sampled_from([1.0, 0.3, 2.5])) for _ in range(2))
    return SoftmaxCase(x=x, axis=axis, scale=scale, temperature=temperature, **draw(masks(shape, axis)))


@st.composite
def attention_cases(draw):
    def near(edges):
        return max(1, draw(st.sampled_from(edges)) + draw(st.integers(-1, 1)))

    queries, keys = near([2, 4, 6, 16, 48, 96]), near([2, 16, 32, 64, 128, 256])
    if draw(st.integers(0, 4)) == 0:
        queries = keys
    batch, groups = draw(st.integers(1, 2)), draw(st.integers(1, 2))
    heads = groups * draw(st.integers(1, 2))
    return attention_case(
        queries,
        keys,
        heads=(batch, heads),
        groups=(draw(st.sampled_from([batch, 1])), groups),
        sizes=(near([8, 16, 32]), near([8, 16, 32])),
        dtype=draw(floats),
        layout=draw(layouts),
        dropout_p=draw(st.sampled_from([0.1, 0.0, 0.5])),
        seed=draw(seeds),
        shared_axes=draw(axis_sets(2)),
        softcap=draw(st.sampled_from([None, None, 0.7, 20.0])),
        return_lse=draw(st.booleans()),
        **draw(st.sampled_from([{}, {"sinks": Array((heads,), fill="minus_inf")}])),
        **draw(masks((batch, heads, queries, keys), 3)),
    )
