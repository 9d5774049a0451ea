"""Random calls. Each function returns an operator's name, its arguments, and a judge of its result.

A judge gets the result, and copies of the arguments as they were before the call.
"""

from functools import partial

import numpy as np

import keepbit
from keepbit._numpy.launch import launch
from keepbit._operators import graph as kernels
from tests import cases, reference
from tests.cases import choice, graph
from tests.cases.judges import check_bits
from tests.reference.choice import uniform

# The campaign's arrays may be constant along a long axis, and then a sum's roundings all go one way.
_GRAPH_SLACK = 4  # the reference adds float64 terms one by one, so it drifts itself


def without(arguments, *names):
    return {name: value for name, value in arguments.items() if name not in names}


def _destination(draw, x):
    out = draw.out(x)
    if out is None or not draw.chance(0.3):
        return {"out": out}
    out[...] = 0
    return {"out": out, "accumulate": True}


def call(draw, name, arguments):
    return getattr(keepbit, name)(**arguments)


def dropout(draw):
    x, name = draw.data(draw.shape(draw.random.randint(0, 5))), draw.pick(("dropout", "dropout_add"))
    arguments = {"x": x, "p": draw.p(), **draw.stream(x.shape, x.ndim), "return_mask": draw.chance(0.6)}
    if name == "dropout_add":
        arguments |= {"residual": draw.addend(x.shape), "bias": draw.pick((None, draw.addend(x.shape)))}
    dtype = reference.promoted_type(*(a.dtype for a in arguments.values() if isinstance(a, np.ndarray)))
    arguments["out"] = draw.out(x if dtype == x.dtype else draw.data(x.shape, dtype))

    def judge(result, given):
        if given["return_mask"]:
            result, keep = result
            check_bits(keep.bits, given)
        cases.assert_same_bits(result, getattr(reference, name)(**without(given, "out", "return_mask")))

    return name, arguments, judge


def keep_mask(draw):
    shape = draw.shape(draw.random.randint(0, 5))
    arguments = {"shape": shape, "p": draw.p(), **draw.stream(shape, len(shape))}
    return "keep_mask", arguments, lambda keep, given: check_bits(keep.bits, given)


def apply_mask(draw):
    x = draw.data(draw.shape(draw.random.randint(0, 5)))
    name, first = draw.pick((("apply_mask", "x"), ("dropout_backward", "dy")))
    keep = np.asarray(draw.noise(draw.squeezed(x.shape)) > -0.5)
    given_keep = draw.bitmask(keep) if draw.chance(0.85) else draw.arena.holding(keep)

    def judge(result, given):
        np.testing.assert_array_equal(result, reference.apply_mask(given[first], keep, given["p"]))

    return name, {first: x, "keep": given_keep, "p": draw.p(), **_destination(draw, x)}, judge


def _rows(draw):
    x = draw.data(draw.shape(draw.random.randint(1, 4)))
    axis = draw.pick((x.ndim - 1, draw.random.randrange(x.ndim)))
    options = {"axis": axis, "scale": draw.pick((1.0, 0.125)), "temperature": draw.pick((1.0, 2.0))}
    log = draw.chance(0.4)
    return x, options, log, "masked_log_softmax" if log else "masked_softmax"


def softmax(draw):
    x, options, log, name = _rows(draw)
    arguments = {"x": x, **options, **draw.masks(x.shape, options["axis"]), "out": draw.out(x)}
    return name, arguments, lambda y, given: cases.check_softmax(y, without(given, "out"), log)


def softmax_backward(draw):
    dy, options, log, name = _rows(draw)
    y = getattr(keepbit, name)(draw.data(dy.shape, dy.dtype), draw.noise(dy.shape) > -1, **options)
    y = draw.arena.holding(y)

    def judge(dx, given):
        cases.check_softmax_backward(dx, given["dy"], given["y"], options, log)

    return f"{name}_backward", {"dy": dy, "y": y, **options, **_destination(draw, dy)}, judge


def attention_arguments(draw, return_lse=False):
    """The arguments, and the result's shape."""
    dtype, groups, rank = draw.pick(draw.floats), draw.pick((1, 1, 2)), draw.random.randint(2, 4)
    batch, heads = draw.pick((1, 2, 3)), groups * draw.pick((1, 1, 2, 3))
    long = draw.size(1100)
    queries, keys = draw.random.sample(
        (long, draw.size((100_000 if draw.chance(0.05) else 3000) // (long + 1))), 2
    )
    depth, width = draw.size(draw.pick((20, 130))), draw.size(draw.pick((20, 130)))
    if draw.chance(0.3):  # as in decoding
        queries, depth, width = draw.random.randint(1, 5), draw.pick((16, 80)), draw.pick((16, 64))
    shapes = {
        "q": (batch, heads, queries, depth),
        "k": (draw.pick((1, batch)), groups, keys, depth),
        "v": (draw.pick((1, batch)), groups, keys, width),
    }
    scores = (batch, heads, queries, keys)[-rank:]
    sizes = dict.fromkeys("qk", draw.pick((1, 1, 1, 1e-4, 5, 30, 1e4))) | {"v": 1}
    arguments = {name: draw.data(shape[-rank:], dtype, sizes[name]) for name, shape in shapes.items()}
    arguments |= {
        "dropout_p": draw.p(),
        **draw.masks(scores, rank - 1),
        **draw.stream(scores, rank if return_lse else rank - 1),
    }
    if "shared_axes" in arguments:
        arguments["shared_axes"] = tuple(axis for axis in arguments["shared_axes"] if axis < rank - 1)
    if draw.chance(0.3):
        arguments["softcap"] = draw.pick((0.5, 30.0))
    if draw.chance(0.3):
        arguments["sinks"] = draw.data((heads if rank > 2 else 1,))
    return arguments, (*scores[:-1], width)


def attention(draw):
    def judge(out, given):
        cases.check_attention(out, given)

    return_lse = draw.chance(0.3)
    return "attention", attention_arguments(draw, return_lse)[0] | {"return_lse": return_lse}, judge


def attention_backward(draw):
    has_dlse = draw.chance(0.3)
    arguments, shape = attention_arguments(draw, has_dlse)
    arguments["dy"] = draw.data(shape, arguments["q"].dtype)
    arguments["dlse"] = (
        draw.data(shape[:-1], reference.compute_type(arguments["q"].dtype)) if has_dlse else None
    )
    arguments["return_dbias"] = "bias" in arguments and draw.chance(0.7)
    arguments["return_dsinks"] = "sinks" in arguments and arguments["return_dbias"] == ("bias" in arguments)

    def judge(gradients, given):
        assert len(gradients) == 3 + given["return_dbias"] + given["return_dsinks"]
        forward = without(given, "dy", "dlse", "return_dbias", "return_dsinks")
        cases.check_attention_backward(gradients, (given["dy"], given["dlse"]), forward)

    return "attention_backward", arguments, judge


def _index(draw, shape, count, is_hostile):
    index = (np.abs(draw.noise(shape)) * count / 3).astype(np.int64) % max(count, 1)
    if is_hostile:
        index = np.where(draw.noise(shape) > 0.5, draw.pick((-1, count, 2**31 - 1, -(2**31))), index)
    return index.astype(draw.pick(("int32", "int64")))


def segment_softmax(draw):
    shape, count = draw.shape(draw.random.randint(1, 3)), draw.size(300) + 1
    arguments = {"x": draw.data(shape), "index": draw.arena.holding(_index(draw, shape[:1], count, False))}
    return (
        "segment_softmax",
        arguments | {"num_segments": draw.pick((None, count))},
        graph.check_segment_softmax,
    )


def _graph_arguments(draw):
    edges, nodes, heads, channels = draw.size(1100), draw.size(60) + 1, draw.size(9), draw.size(40)
    arguments = {"scores": draw.data((edges, heads)), "values": draw.data((nodes, heads, channels))}
    arguments["edges"] = draw.arena.holding(_index(draw, (2, edges), nodes, False))
    return arguments | {"dropout_p": draw.p(), "seed": draw.random.getrandbits(64)}


def graph_attention(draw):
    return (
        "graph_attention",
        _graph_arguments(draw),
        partial(graph.check_graph_attention, slack=_GRAPH_SLACK),
    )


def graph_attention_backward(draw):
    arguments = _graph_arguments(draw)
    arguments["dy"] = draw.data(arguments["values"].shape, arguments["values"].dtype)

    def judge(gradients, given):
        graph.check_graph_attention_backward(gradients, given["dy"], without(given, "dy"), _GRAPH_SLACK)

    return "graph_attention_backward", arguments, judge


def _past_the_checks(draw):
    """The graph kernels on indices that are out of range, as JAX's traced ones may be."""
    edges, nodes, heads, channels = draw.size(1100), draw.size(60), draw.size(9), draw.size(40)

    def guarded(values):
        array = draw.arena.empty(values.shape, values.dtype)
        array[...] = values
        return array

    sources, targets = (guarded(_index(draw, (edges,), nodes, True)) for _ in range(2))
    x, values = guarded(draw.noise((edges, heads))), guarded(draw.noise((nodes, heads, channels)))
    along, queries = {"values": values, "sources": sources, "targets": targets}, draw.pick((None, values))
    launch(kernels.SEGMENT_SOFTMAX, kernels.SegmentOptions(nodes), x=x, index=targets)
    launch(kernels.SEGMENT_SOFTMAX_BACKWARD, kernels.SegmentOptions(nodes), dy=x, y=x, index=targets)
    launch(kernels.EDGE_SUM, kernels.EdgeOptions(nodes), weights=x, queries=queries, **along)
    att = draw.pick((None, guarded(draw.noise((heads, channels)))))
    launch(kernels.EDGE_DOT, kernels.EdgeOptions(nodes), queries=values, att=att, **along)


def hostile_graph(draw):
    _past_the_checks(draw)
    return graph_attention(draw)


def _choice_arguments(draw):
    x = draw.data(draw.shape(draw.random.randint(1, 3)))
    where = draw.masks(x.shape, x.ndim - 1).get("where")
    return {"x": x, "where": where, "temperature": draw.pick((1.0, 0.25))}


def _with_index(draw, arguments):
    *rows, length = arguments["x"].shape
    index = np.asarray(_index(draw, tuple(rows), length + 1, False) - 1)
    return arguments | {"index": draw.arena.holding(index)}


def log_prob(draw):
    return "masked_log_prob", _with_index(draw, _choice_arguments(draw)), choice.check_log_prob


def entropy(draw):
    return "masked_entropy", _choice_arguments(draw), choice.check_entropy


def log_prob_backward(draw):
    arguments = _with_index(draw, _choice_arguments(draw))
    arguments |= {name: draw.data(arguments["index"].shape, "float32") for name in ("dlog_prob", "dentropy")}

    def judge(dx, given):
        choice.check_gradient(dx, given["dlog_prob"], given["dentropy"], given)

    return "masked_log_prob_backward", arguments, judge


def sample(draw):
    def judge(result, given):
        choice.check_sample(result, uniform(result.shape, given["seed"]), given)

    return "masked_sample", _choice_arguments(draw) | {"seed": draw.random.getrandbits(64)}, judge


DROPOUT = [dropout, dropout, keep_mask, apply_mask]
ALL = [*DROPOUT, softmax, softmax, softmax_backward, attention, attention_backward]
ALL += [segment_softmax, hostile_graph, graph_attention_backward]
ALL += [log_prob, entropy, log_prob_backward, sample]

ODD_VALUES = [
    None,
    -1,
    0,
    1.5,
    2**63,
    -(2**70),
    1e308,
    np.nan,
    np.inf,
    "x",
    b"",
    (),
    (0, 0),
    [[1]],
    True,
    1j,
    ...,
]


def spoil(draw, arguments):
    """Replace one argument with something that is most likely wrong."""
    name = draw.pick(sorted(arguments))
    shape = list(getattr(arguments[name], "shape", ()))
    if name == "shard" or not shape or draw.chance(0.3):
        other = draw.shape(draw.random.randint(0, 4))
        shard = keepbit.Shard(other, [draw.pick((-1, 0, 5, 2**62)) for _ in other])
        return arguments | {name: draw.pick((*ODD_VALUES, shard, draw.data(other)))}
    axis = draw.random.randrange(len(shape))
    shape[axis] = draw.pick((0, 1, max(shape[axis] - 1, 0), shape[axis] + 1))
    if isinstance(arguments[name], keepbit.BitMask):
        return arguments | {name: draw.bitmask(draw.noise(shape) > 0)}
    dtype = draw.pick([arguments[name].dtype] * 4 + [*draw.floats, "int32", "bool", "complex64", ">f4"])
    return arguments | {name: draw.data(tuple(shape[draw.pick((0, 0, 1)) :]), dtype)}
