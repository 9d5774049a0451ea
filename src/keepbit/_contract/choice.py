"""Choosing among the visible: the checks and kernels of log-probability, entropy and sampling.

All work along the last axis. An array with numbers for each row is contiguous, and may have any shape that
holds them in the rows' order.
"""

from typing import Any, NamedTuple

from keepbit._contract.arrays import ArrayInfo, Shape, check_float, check_integers, compute_type
from keepbit._contract.kernel import Kernel, Result
from keepbit._contract.masks import Infos, check_masks
from keepbit._contract.scalars import check_positive
from keepbit._contract.softmax import SoftmaxOptions

# What forward leaves for backward, along the last axis of `stats`. All are finite, but in a row with a NaN.
STATS = ("row_max", "log_sum", "entropy", "index_is_visible")
# A row's random number is its stream number's leading bits, as a sum of two float32s: JAX may lack float64.
PART_BITS = 24
# exp gives 0 long before this. Holding a logarithm above it keeps `0 * -inf` out of the entropy.
LOWEST_LOG = -1e4


class ChoiceOptions(NamedTuple):
    temperature: float
    where_shape: Shape | None = None  # as in softmax
    index_type: str = "int64"  # of a sample

    def of_softmax(self, rank: int) -> SoftmaxOptions:
        return SoftmaxOptions(rank - 1, 1.0, self.temperature, where_shape=self.where_shape)


class UniformOptions(NamedTuple):
    rows: Shape


def check_choice(
    x: ArrayInfo, masks: Infos, index: ArrayInfo | None, temperature: Any, name: str = "x"
) -> ChoiceOptions:
    check_float(name, x.dtype)
    if len(x.shape) == 0:
        raise ValueError(f"{name} has no axes; its last axis must hold the logits to choose among")
    where_shape = check_masks(name, x.shape, len(x.shape) - 1, masks, is_choice=True)
    if index is not None:
        check_integers("index", index)
        if tuple(index.shape) != tuple(x.shape[:-1]):
            raise ValueError(
                f"index has shape {tuple(index.shape)}; it must be {tuple(x.shape[:-1])}, one for each row"
            )
    return ChoiceOptions(check_positive("temperature", temperature), where_shape)


def check_below(name: str, highest: int, count: int) -> None:
    """For where the host can see the index."""
    if highest >= count:
        raise ValueError(f"{name} holds {highest}; each must be below {count}, or negative to give 0")


def _describe_choice(options: ChoiceOptions, x: ArrayInfo, **others: ArrayInfo) -> dict[str, Result]:
    by_row = Result(tuple(x.shape[:-1]), compute_type(x.dtype))
    results = {"entropy": by_row, "stats": Result((*by_row.shape, len(STATS)), by_row.dtype)}
    return {"log_prob": by_row} | results if "index" in others else results


# Too large an index gives NaN.
CHOICE = Kernel(
    "choice",
    "choice",
    ("x", "where", "index"),
    ("log_prob", "entropy", "stats"),
    _describe_choice,
    ("index",),
)
CHOICE_BACKWARD = Kernel(
    "choice",
    "choice_backward",
    ("x", "where", "index", "stats", "dlog_prob", "dentropy"),
    ("out",),
    lambda options, x, **_: {"out": Result(x.shape, x.dtype, like="x")},
    ("index", "stats", "dlog_prob", "dentropy"),
)
UNIFORM = Kernel(
    "choice",
    "uniform",
    ("seed",),
    ("u",),
    lambda options, **_: {"u": Result((*options.rows, 2), "float32")},
)
# The first position at which the running sum of probabilities passes `u`.
SAMPLE = Kernel(
    "choice",
    "sample",
    ("x", "where", "u"),
    ("index",),
    lambda options, x, **_: {"index": Result(tuple(x.shape[:-1]), options.index_type)},
    ("u",),
)
