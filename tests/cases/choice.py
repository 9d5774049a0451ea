"""The cases of log-probability, entropy and sampling, and their judges."""

import functools
import pickle

import numpy as np

from tests.cases.case import Array, Case, poisoned
from tests.cases.judges import assert_within, unit
from tests.reference import FLOATS, choice, compute_type


class ChoiceCase(Case):
    def poison(self, arguments, rng):
        if (where := arguments.get("where")) is None:
            return arguments
        hidden = np.asarray(where.to_bool() if hasattr(where, "to_bool") else where) == 0
        return arguments | {"x": poisoned(arguments["x"], hidden, rng, self.recipe["x"].layout)}


def choice_case(
    shape, dtype="float32", layout="contiguous", fill="normal", mask="bool", shown="most", **options
):
    """One index in five is negative."""
    options.setdefault("index", Array(shape[:-1], "int64", layout, range(-1 - shape[-1] // 4, shape[-1])))
    if mask:
        options.setdefault("where", Array(shape, mask, fill=shown))
    return ChoiceCase(x=Array(shape, dtype, layout, fill), **options)


CHOICE = [
    choice_case((600, 19), "float64", fill="wide", quick=True),  # whose small results the bound can see
    *(
        choice_case((21, n), quick=n in (1, 18))
        for n in (1, 2, 7, 15, 16, 17, 18, 63, 64, 65, 197, 2049, 5000)
    ),
    *(choice_case(shape, quick=True) for shape in [(9,), (0, 5), (3, 0), (2, 1, 3, 40)]),
    *(choice_case((7, 77), dtype, fill="minus_inf", temperature=0.7, quick=True) for dtype in FLOATS),
    *(choice_case((30, 19), fill=fill, quick=True) for fill in ("rare_nan", "wide")),
    *(choice_case((9, 33), temperature=temperature, quick=True) for temperature in (1e-30, 1e30)),
    *(choice_case((9, 33), mask=mask, quick=mask != "int32") for mask in (None, "bit", "int32")),
    *(choice_case((40, 20), shown=shown, quick=True) for shown in ("few", "none")),
    *(
        choice_case((3, 5, 37), where=Array(shape, "bool", fill="most"))
        for shape in [(37,), (3, 1, 37), (1, 5, 1)]
    ),
    *(
        choice_case((3, 20, 21), layout=layout, quick=layout == "transposed")
        for layout in ("transposed", "heads_inside", "strided", "padded", "reversed", "broadcast")
    ),
    *(
        choice_case((9, 99), index=Array((9,), dtype, fill=range(99)))
        for dtype in ("int8", "int32", "uint64")
    ),
    choice_case((3000, 64)),
    choice_case((3, 50_257), "bfloat16", mask="bit", shown="few"),
    *(choice_case((2, 1_000_000), dtype) for dtype in ("float32", "float64")),
    choice_case((2**18 + 3,), mask="bit"),
]


@functools.lru_cache(maxsize=1)
def _distribution_of(pickled):
    return choice.distribution(*pickle.loads(pickled))


def _distribution(arguments):
    """Each judge of a call needs it, and long doubles are slow."""
    given = arguments["x"], arguments.get("where"), arguments.get("temperature", 1.0)
    return _distribution_of(pickle.dumps(given))


def _compute(arguments):
    return np.dtype(compute_type(arguments["x"].dtype))


@np.errstate(all="ignore")
def _check_logarithms(actual, exact, arguments):
    """Within 8 units, as log softmax is."""
    assert (actual.shape, actual.dtype) == (exact.shape, _compute(arguments))
    assert_within(actual, exact, 8 * unit(np.maximum(np.abs(exact.astype(float)), 1), actual.dtype))


def check_entropy(entropy, arguments):
    _check_logarithms(entropy, choice.entropy(*_distribution(arguments)), arguments)


def check_log_prob(log_prob, arguments):
    _check_logarithms(log_prob, choice.log_prob(_distribution(arguments)[1], arguments["index"]), arguments)
    assert not log_prob[arguments["index"] < 0].any()


@np.errstate(all="ignore")
def check_gradient(dx, dlog_prob, dentropy, arguments):
    """`log_p` is good to 8 units, and so `p` to as many times `log_p`, as in PyTorch."""
    (p, log_p), x, temperature = _distribution(arguments), arguments["x"], arguments.get("temperature", 1.0)
    index = arguments.get("index", np.full(x.shape[:-1], -1)).astype(np.int64)
    exact = choice.gradient(p, log_p, index, dlog_prob, dentropy, temperature)
    depth = np.where(p > 0, 1 - log_p, 0)
    factor = abs(np.nan_to_num(dlog_prob, posinf=0, neginf=0))[..., None]
    factor = factor + abs(dentropy)[..., None] * (depth + choice.entropy(p, log_p)[..., None])
    size = ((np.arange(x.shape[-1]) == index[..., None]) + p * depth + 1e-30) * factor / temperature
    bound = 8 * unit(size.astype(float), _compute(arguments)) + unit(np.abs(exact.astype(float)), x.dtype)
    assert (dx.shape, dx.dtype) == (x.shape, x.dtype)
    assert_within(dx, exact, np.where(log_p == -np.inf, 0, bound))


def check_sample(sample, u, arguments):
    """Its stretch of the running sum holds `u`, to rounding."""
    p, _ = _distribution(arguments)
    assert sample.shape == p.shape[:-1]
    has_none = ~(p.sum(-1) > 0)
    np.testing.assert_array_equal(sample == -1, has_none)
    if has_none.all():
        return
    own, end = (np.take_along_axis(each, sample[..., None], -1)[..., 0] for each in (p, p.cumsum(-1)))
    slack = max(16 * np.finfo(_compute(arguments)).eps, 2.0**-47)
    assert (has_none | ((own > 0) & (end - own - slack <= u) & (u <= end + slack))).all()


def without_index(arguments):
    return {name: value for name, value in arguments.items() if name != "index"}
