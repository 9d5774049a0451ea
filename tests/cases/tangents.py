"""Attention's forward mode: its cases, their tangents, and a judge that differences the reference."""

import numpy as np

from keepbit import Shard
from tests import reference
from tests.cases.attention import ATTENTION, DROP, attention_case
from tests.cases.case import Array, quick
from tests.cases.judges import DIFFERENTIABLE
from tests.cases.softmax import lengths

# With blocks of 8 queries, the last of each is short.
EVERY_OPTION = [
    attention_case(
        21,
        45,
        heads=(2, 4),
        groups=(1, 2),
        sizes=(6, 5),
        where=Array((2, 1, 21, 45), "bit", fill="most"),
        lengths=Array((2, 1, 21), "int32", fill=range(50)),
        starts=Array((2,), "int32", fill=range(9)),
        bias=Array((4, 21, 45), fill="minus_inf"),
        sinks=Array((4,)),
        causal="lower_right",
        window=(30, None),
        softcap=2.5,
        return_lse=True,
        **DROP,
    ),
    attention_case(
        19,
        19,
        heads=(3,),
        sizes=(4, 3),
        shard=Shard((7, 90, 90), (2, 40, 29)),
        window=(12, 3),
        bias=Array((19,)),
        return_lse=True,
        **DROP,
    ),
    attention_case(19, 37, heads=(), sizes=(4, 3), lengths=lengths((19,), 37), shared_axes=0, **DROP),
]
# Differences cannot follow logits that are huge.
ALL = [*EVERY_OPTION, *(case for case in quick(ATTENTION) if "huge" not in str(case))]


def tangents_for(arguments, names=DIFFERENTIABLE):
    """Seeded, and not finite wherever the argument is not, since attention must ignore those places."""
    rng, given = np.random.default_rng(0), {name: arguments[name] for name in names if name in arguments}
    return {
        name: np.where(np.isfinite(array), rng.standard_normal(array.shape), np.nan).astype(array.dtype)
        for name, array in given.items()
    }


@np.errstate(invalid="ignore")
def check_tangents(found, arguments, tangents, step=1e-6):
    """`found` is the tangent of the output, or of `(out, lse)`."""

    def results(distance):
        wide = {name: arguments[name].astype(np.float64) for name in DIFFERENTIABLE if name in arguments}
        wide |= {
            name: wide[name] + distance * np.nan_to_num(t.astype(np.float64)) for name, t in tangents.items()
        }
        lse = [reference.attention_lse(**arguments | wide)] if arguments.get("return_lse") else []
        return [reference.attention(**arguments | wide), *lse]

    tolerance = max(1e-5, 2 * float(reference.finfo(arguments["q"].dtype).eps))
    listed = found if arguments.get("return_lse") else [found]
    for actual, after, before in zip(listed, results(step), results(-step), strict=True):
        expected = np.where(after == before, 0, (after - before) / (2 * step))  # an empty row's lse is -inf
        assert actual.shape == expected.shape
        bound = tolerance * np.abs(expected).max(initial=1e-3)
        np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=bound, equal_nan=False)
