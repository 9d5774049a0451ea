"""The case lists that every back end runs, through the Triton kernels."""

import pytest

import keepbit.torch
from tests import cases, reference
from tests.cases import assert_same_bits
from tests.cases.tensors import to_array
from tests.gpu.device import DEVICE, both_forms, check_attention, check_softmax, differentiate, for_each

pytestmark = pytest.mark.compiles


@for_each(cases.KEEP_MASK, few=1)
def test_keep_mask(case):
    arguments = case.arguments()
    cases.check_bits(to_array(keepbit.torch.keep_mask(**arguments, device=DEVICE).bits), arguments)


@for_each(cases.DROPOUT)
def test_dropout(case):
    arguments = case.arguments()
    expected = reference.dropout(**arguments)
    y, keep, backward = differentiate("dropout", arguments, ["x"], return_mask=True)
    assert_same_bits(y, expected)
    assert_same_bits(*backward(arguments["x"]), expected)
    if arguments.get("training", True):
        cases.check_bits(to_array(keep.bits), arguments)


@for_each(cases.DROPOUT_ADD, few=0)
def test_dropout_add(case):
    arguments = case.arguments()
    y, backward = differentiate("dropout_add", arguments, ["x"])
    assert_same_bits(y, reference.dropout_add(**arguments))
    dx = reference.apply_mask(y, cases.expected_keep(arguments), arguments["p"])
    assert_same_bits(*backward(y), dx.astype(arguments["x"].dtype))


@for_each(cases.APPLY_MASK, few=1)
def test_apply_mask(case):
    arguments = case.arguments()
    y, backward = differentiate("apply_mask", arguments, ["x"])
    for result in (y, *backward(arguments["x"])):
        assert_same_bits(result, reference.apply_mask(**arguments))


@both_forms
@for_each(cases.SOFTMAX, few=0)
def test_softmax(case, log):
    check_softmax(case.arguments(), log)


@for_each(cases.ATTENTION, few=0)
def test_attention(case):
    check_attention(case.arguments())
