"""One list of cases for each operator, and the judges of their results, for every front and back end.

    @pytest.mark.parametrize("case", cases.quick(cases.SOFTMAX), ids=str)
    def test_softmax(case):
        arguments = case.arguments()  # NumPy arrays and options, under the NumPy API's keywords
        cases.check_softmax(keepbit.masked_softmax(**arguments), arguments)

Judges take NumPy arrays. `tests.cases.tensors` converts to and from PyTorch.
"""

from tests.cases.attention import ATTENTION
from tests.cases.case import LAYOUTS, Array, Case, lay_out, output_gradient, quick
from tests.cases.dropout import APPLY_MASK, DROPOUT, DROPOUT_ADD, KEEP_MASK, KNOWN_MASKS
from tests.cases.judges import (
    assert_same_bits,
    assert_within,
    check_attention,
    check_attention_backward,
    check_bits,
    check_softmax,
    check_softmax_backward,
    expected_keep,
)
from tests.cases.records import check_recorded, recorded
from tests.cases.softmax import SOFTMAX

__all__ = [
    "APPLY_MASK",
    "ATTENTION",
    "DROPOUT",
    "DROPOUT_ADD",
    "KEEP_MASK",
    "KNOWN_MASKS",
    "LAYOUTS",
    "SOFTMAX",
    "Array",
    "Case",
    "assert_same_bits",
    "assert_within",
    "check_attention",
    "check_attention_backward",
    "check_bits",
    "check_recorded",
    "check_softmax",
    "check_softmax_backward",
    "expected_keep",
    "lay_out",
    "output_gradient",
    "quick",
    "recorded",
]
