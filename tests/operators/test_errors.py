"""Bad input gets the right kind of error, which names it, before anything is written or drawn."""

import inspect

import numpy as np
import pytest
import torch

import keepbit
import keepbit.torch
from keepbit import Shard
from tests.operators.front_ends import TorchFrontEnd
from tests.reference.dtypes import HAS_LONG_DOUBLE

SHAPE = (2, 4, 3, 5)  # of `x`, and of attention's scores
X = np.ones(SHAPE, np.float32)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


QKV = {"q": ones(2, 4, 3, 8), "k": ones(2, 2, 5, 8), "v": ones(2, 2, 5, 6), "dropout_p": 0.5}
VALID = {
    "dropout": {"x": X, "p": 0.5},
    "dropout_add": {"x": X, "residual": X, "p": 0.5},
    "keep_mask": {"shape": SHAPE, "p": 0.5, "seed": 1},
    "apply_mask": {"x": X, "keep": X != 0, "p": 0.5},
    "dropout_backward": {"dy": X, "keep": X != 0, "p": 0.5},
    "masked_softmax": {"x": X},
    "masked_log_softmax": {"x": X},
    "masked_softmax_backward": {"dy": X, "y": X},
    "masked_log_softmax_backward": {"dy": X, "y": X},
    "attention": QKV,
    "attention_backward": {"dy": ones(2, 4, 3, 6), **QKV, "seed": 1},
}
DROPPING = ["dropout", "dropout_add"]
APPLYING = ["apply_mask", "dropout_backward"]
SOFTMAX = ["masked_softmax", "masked_log_softmax"]
SOFTMAX_BACKWARD = ["masked_softmax_backward", "masked_log_softmax_backward"]
ATTENTION = ["attention", "attention_backward"]
DRAWING = [*DROPPING, "keep_mask", *ATTENTION]
MASKING = SOFTMAX + ATTENTION
WITH_OUT = DROPPING + APPLYING + SOFTMAX + SOFTMAX_BACKWARD

NOT_PROBABILITIES = [(-0.1, ValueError), (1.5, ValueError), (np.nan, ValueError), ("0.5", TypeError)]
NOT_POSITIVE = [*((value, ValueError) for value in (0, -1.0, np.inf, np.nan)), ("1", TypeError)]

# (functions, what is wrong with the call, the error, what its message shows)
FAULTS = [
    *(
        ([*DROPPING, "apply_mask", *SOFTMAX], {"x": X.astype(dtype)}, TypeError, [dtype, "float32"])
        for dtype in ("int32", "bool", "complex64")
    ),
    *(
        ([*DROPPING, "keep_mask", *APPLYING], {"p": p}, error, ["p is", str(p), "0 to 1"])
        for p, error in NOT_PROBABILITIES
    ),
    *((ATTENTION, {"dropout_p": p}, error, ["dropout_p", str(p)]) for p, error in NOT_PROBABILITIES),
    (DROPPING, {"p": np.nan, "training": False}, ValueError, ["p is nan"]),
    (ATTENTION, {"dropout_p": -0.1, "training": False}, ValueError, ["dropout_p is -0.1"]),
    (APPLYING, {"p": 2, "keep": None}, ValueError, ["p is 2"]),
    (DRAWING, {"seed": 2**64}, ValueError, ["seed", str(2**64)]),
    (DRAWING, {"seed": -(2**63) - 1}, ValueError, ["seed", "-2**63"]),
    (DRAWING, {"seed": 1.5}, TypeError, ["seed", "1.5", "int"]),
    (DRAWING, {"seed": "1"}, TypeError, ["seed", "'1'"]),
    (DRAWING, {"shared_axes": (1, -3)}, ValueError, ["shared_axes", "(1, -3)"]),
    (DRAWING, {"shared_axes": 4}, ValueError, ["shared_axes", "4", "-4 to 3"]),
    (DRAWING, {"shared_axes": 1.0}, TypeError, ["shared_axes", "1.0"]),
    (DRAWING, {"seed": 1, "shard": Shard((2, 4, 4, 5), (0, 0, 2, 0))}, ValueError, ["shard", "axis 2"]),
    (DRAWING, {"seed": 1, "shard": Shard((9, 4, 3, 5), (-1, 0, 0, 0))}, ValueError, ["shard", "axis 0"]),
    (DRAWING, {"seed": 1, "shard": Shard((4, 3, 5), (0, 0, 0))}, ValueError, ["shard", "4 axes"]),
    (DRAWING, {"seed": 1, "shard": (SHAPE, (0, 0, 0, 0))}, TypeError, ["shard", "Shard("]),
    (DRAWING, {"seed": None, "shard": Shard(SHAPE, (0, 0, 0, 0))}, ValueError, ["seed"]),
    (["keep_mask"], {"shape": (3, -1)}, ValueError, ["shape", "(3, -1)"]),
    (["keep_mask"], {"shape": (2.5,)}, TypeError, ["shape", "2.5"]),
    (["dropout_add"], {"residual": ones(2, 2, 4, 3, 5)}, ValueError, ["residual", "(2, 2, 4, 3, 5)"]),
    (["dropout_add"], {"residual": X.astype(int)}, TypeError, ["residual", "int64"]),
    (["dropout_add", *MASKING], {"bias": ones(4)}, ValueError, ["bias", "(4,)", str(SHAPE)]),
    (["dropout_add", *MASKING], {"bias": X != 0}, TypeError, ["bias", "bool"]),
    (APPLYING, {"keep": X}, TypeError, ["keep", "float32", "bool"]),
    (APPLYING, {"keep": ones(3, 5, dtype=bool)}, ValueError, ["keep", "(3, 5)", str(SHAPE)]),
    (APPLYING, {"keep": ones(2, 4, 3, 4, dtype=bool)}, ValueError, ["keep", "(2, 4, 3, 4)"]),
    (MASKING, {"where": X}, TypeError, ["where", "float32", "mask != 0", "bias="]),
    (MASKING, {"where": ones(2, 5, dtype=bool)}, ValueError, ["(2, 5)", "where[:, None, None, :]"]),
    (MASKING, {"where": ones(3, 5, dtype=bool)}, ValueError, ["where", "(3, 5)"]),
    (MASKING, {"where": ones(1, *SHAPE, dtype=bool)}, ValueError, ["where", "(1, 2, 4, 3, 5)"]),
    (MASKING, {"where": ones(4, dtype=bool)}, ValueError, ["where", "(4,)", str(SHAPE)]),
    (SOFTMAX, {"x": X[:1], "where": X != 0}, ValueError, ["where", "(1, 4, 3, 5)"]),
    (MASKING, {"lengths": ones(2)}, TypeError, ["lengths", "float32", "integer"]),
    (MASKING, {"lengths": ones(2, dtype=bool)}, TypeError, ["lengths", "bool"]),
    (MASKING, {"lengths": ones(3, dtype=int)}, ValueError, ["lengths", "(3,)", "(2, 4, 3)"]),
    (MASKING, {"lengths": ones(2, 4, 3, 1, dtype=int)}, ValueError, ["lengths", "(2, 4, 3, 1)"]),
    (MASKING, {"causal": True}, ValueError, ["causal", "upper_left", "lower_right"]),
    (MASKING, {"causal": "left"}, ValueError, ["causal", "'left'", "upper_left"]),
    (MASKING, {"causal": 0.5}, TypeError, ["causal", "0.5"]),
    (MASKING, {"window": (1, 1)}, ValueError, ["window", "causal="]),
    (MASKING, {"window": (-1, 0), "causal": "upper_left"}, ValueError, ["window", "(-1, 0)"]),
    (MASKING, {"window": (1, 2, 3), "causal": "upper_left"}, ValueError, ["window", "(left, right)"]),
    (MASKING, {"window": (1.5, 0), "causal": "upper_left"}, TypeError, ["window", "1.5"]),
    (MASKING, {"window": 3}, TypeError, ["window", "(left, right)"]),
    (SOFTMAX, {"causal": "upper_left", "axis": 1}, ValueError, ["causal", "last axis"]),
    (SOFTMAX, {"x": ones(5), "causal": True}, ValueError, ["causal", "2 axes"]),
    (SOFTMAX, {"x": ones()}, ValueError, ["axis", "0 axes"]),
    (SOFTMAX + SOFTMAX_BACKWARD, {"axis": -5}, ValueError, ["axis", "-5", "-4 to 3"]),
    (SOFTMAX + SOFTMAX_BACKWARD, {"axis": (0, 1)}, TypeError, ["axis", "(0, 1)"]),
    *(
        (SOFTMAX + SOFTMAX_BACKWARD, {"temperature": value}, error, ["temperature", str(value), "above 0"])
        for value, error in NOT_POSITIVE
    ),
    *(
        (MASKING + SOFTMAX_BACKWARD, {"scale": value}, error, ["scale", str(value), "above 0"])
        for value, error in NOT_POSITIVE
    ),
    ([*SOFTMAX_BACKWARD, "attention_backward"], {"dy": X[0]}, ValueError, ["dy", "(4, 3, 5)"]),
    (SOFTMAX_BACKWARD, {"dy": X.astype(float)}, TypeError, ["dy", "float64", "float32"]),
    (ATTENTION, {"k": ones(2, 3, 5, 8), "v": ones(2, 3, 5, 6)}, ValueError, ["3 heads", "4 heads"]),
    (ATTENTION, {"k": ones(2, 2, 5, 7)}, ValueError, ["(2, 4, 3, 8)", "(2, 2, 5, 7)"]),
    (ATTENTION, {"v": ones(2, 2, 4, 6)}, ValueError, ["(2, 2, 5, 8)", "(2, 2, 4, 6)"]),
    (ATTENTION, {"v": ones(2, 1, 5, 6)}, ValueError, ["(2, 1, 5, 6)"]),
    (ATTENTION, {"q": ones(3, 4, 3, 8)}, ValueError, ["(3, 4, 3, 8)", "batch"]),
    (ATTENTION, {"q": ones(4, 3, 8)}, ValueError, ["(4, 3, 8)", "rank"]),
    (ATTENTION, dict.fromkeys("qkv", ones(8)), ValueError, ["(8,)", "rank"]),
    (ATTENTION, {"v": QKV["v"].astype("float16")}, TypeError, ["float32", "float16"]),
    (ATTENTION, {name: QKV[name].astype(int) for name in "qkv"}, TypeError, ["q", "int64"]),
    (ATTENTION, {"seed": 1, "shard": Shard((2, 4, 3, 9), (0,) * 4)}, NotImplementedError, ["shard", "keys"]),
    (ATTENTION, {"shared_axes": -1}, NotImplementedError, ["shared_axes", "keys"]),
    (["attention_backward"], {"seed": None}, (TypeError, ValueError), ["seed", "None"]),
    (["attention_backward"], {"seed": np.random.default_rng(0)}, TypeError, ["seed", "int"]),
    *(
        (ATTENTION, {"softcap": cap}, ValueError, ["softcap", str(cap)])
        for cap in (0.0, -1.0, np.inf, np.nan)
    ),
    (ATTENTION, {"softcap": "50"}, TypeError, ["softcap"]),
    *((ATTENTION, {"sinks": ones(*shape)}, ValueError, ["sinks", "(4,)"]) for shape in [(), (1,), (2, 4)]),
    (ATTENTION, {"sinks": np.ones(4, int)}, TypeError, ["sinks", "int64"]),
    (["attention"], {"return_lse": "yes"}, TypeError, ["return_lse"]),
    ([*SOFTMAX, *ATTENTION], {"starts": ones(2)}, TypeError, ["starts", "float32"]),
    ([*SOFTMAX, *ATTENTION], {"starts": np.ones(3, int)}, ValueError, ["starts", "(3,)"]),
    (
        [*SOFTMAX, *ATTENTION],
        {"where": keepbit.BitMask.from_bool(ones(6) > 0)},
        ValueError,
        ["where", "(6,)"],
    ),
    (["attention_backward"], {"dlse": ones(2, 4)}, ValueError, ["dlse", "(2, 4, 3)"]),
    (["attention_backward"], {"return_dsinks": True}, ValueError, ["return_dsinks", "sinks"]),
    (["attention_backward"], {"return_dbias": True}, ValueError, ["return_dbias", "bias"]),
]

MASKED = np.ma.masked_array(X)
NUMPY_FAULTS = [
    ([*DROPPING, "apply_mask", *SOFTMAX], {"x": MASKED}, TypeError, ["x", "mask"]),
    (["dropout_add"], {"residual": MASKED}, TypeError, ["residual", "mask"]),
    (["dropout_add", *MASKING], {"bias": MASKED}, TypeError, ["bias", "mask"]),
    (MASKING, {"where": MASKED != 0}, TypeError, ["where", "mask"]),
    (APPLYING, {"keep": MASKED != 0}, TypeError, ["keep", "mask"]),
    (ATTENTION, {"q": np.ma.masked_array(QKV["q"])}, TypeError, ["q", "mask"]),
    *[(DROPPING + SOFTMAX, {"x": X.astype(np.longdouble)}, TypeError, ["x", "float64"])] * HAS_LONG_DOUBLE,
    (WITH_OUT, {"out": MASKED.copy()}, TypeError, ["out", "mask"]),
    (WITH_OUT, {"out": X.tolist()}, TypeError, ["out", "list"]),
    (WITH_OUT, {"out": X.astype(float)}, TypeError, ["out", "float64", "float32"]),
    (WITH_OUT, {"out": ones(2, 4, 15)}, ValueError, ["out", "(2, 4, 15)", str(SHAPE)]),
    (WITH_OUT, {"out": np.frombuffer(X.tobytes(), X.dtype).reshape(SHAPE)}, ValueError, ["out", "read-only"]),
    *(
        (WITH_OUT, {"out": np.ndarray(SHAPE, X.dtype, X.copy(), 0, strides)}, ValueError, ["out", "overlaps"])
        for strides in [(0, 60, 20, 4), (240, 60, 16, 4), (240, 60, 20, 2), (4, 4, 4, 4)]
    ),
    (APPLYING + SOFTMAX_BACKWARD, {"out": None, "accumulate": True}, ValueError, ["accumulate", "out"]),
]


def each_call(faults, module):
    return [
        pytest.param(name, fault, error, shown, id=f"{name}-{'-'.join(fault)}-{number}")
        for number, (names, fault, error, shown) in enumerate(faults)
        for name in names
        if name in module.__all__
    ]


def assert_refused(call, error, shown):
    with pytest.raises(error) as raised:
        call()
    for text in shown:
        assert text in str(raised.value)


@pytest.mark.parametrize("name", VALID)
def test_the_calls_are_valid_but_for_the_fault(name):
    assert getattr(keepbit, name)(**VALID[name]) is not None


@pytest.mark.parametrize(("name", "fault", "error", "shown"), each_call(FAULTS + NUMPY_FAULTS, keepbit))
def test_numpy(rng, name, fault, error, shown):
    function, state = getattr(keepbit, name), rng.bit_generator.state
    out = np.full(np.shape(fault.get("x", X)), 7, np.float32)
    watched = {"seed": rng, "out": out}
    watched = {key: watched[key] for key in watched.keys() & inspect.signature(function).parameters}
    assert_refused(lambda: function(**watched | VALID[name] | fault), error, shown)
    assert (out == 7).all()
    assert rng.bit_generator.state == state


@pytest.mark.parametrize(("name", "fault", "error", "shown"), each_call(FAULTS, keepbit.torch))
def test_torch(name, fault, error, shown):
    state = torch.get_rng_state()
    assert_refused(lambda: TorchFrontEnd().call(name, **VALID[name] | fault), error, shown)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_out_whose_rows_interleave_does_not_overlap_itself():
    out = np.ndarray((3, 2), np.float32, np.zeros(8, np.float32), 0, (8, 12))
    assert keepbit.dropout(ones(3, 2), 0.0, out=out).all()


def test_a_torch_generator_is_refused_with_a_pointer_to_draw_seed():
    assert_refused(
        lambda: keepbit.torch.dropout(torch.ones(3), seed=torch.Generator()), TypeError, ["draw_seed"]
    )


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError)])
def test_a_bad_thread_count_changes_nothing(count, error):
    before = keepbit.get_num_threads()
    assert_refused(lambda: keepbit.set_num_threads(count), error, [str(count), "threads"])
    assert keepbit.get_num_threads() == before
