"""`torch.export`, and ONNX."""

import io

import numpy as np
import pytest
import torch
from torch.export import Dim, export
from torch.testing import assert_close

import keepbit.torch as kt
from tests.torch_ops.calls import CALLS, ONE_OF_EACH_OPERATOR, assert_same, each, with_gradients


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def _dynamic_shapes(shapes):
    """The sizes that grow with `n`, marked so that export fails if it must fix one."""
    return [
        {axis: Dim.DYNAMIC for axis, (a, b) in enumerate(zip(small, large, strict=True)) if a != b}
        for small, large in zip(shapes(5), shapes(6), strict=True)
    ]


def _export(call, function, strict=False):
    shapes = (tuple(_dynamic_shapes(call.shapes)),)
    return export(
        Wrapped(function), call.inputs(5, requires_grad=False), dynamic_shapes=shapes, strict=strict
    )


@each(quick=ONE_OF_EACH_OPERATOR)
def test_an_exported_program_gives_the_same_values_and_gradients_at_another_size(call):
    program = _export(call, call.bound())
    assert_close(
        with_gradients(program.module(), call.inputs(9)), with_gradients(call.bound(), call.inputs(9))
    )


@each("dropout_linear", "masked_softmax", "attention")
def test_a_strict_program_survives_decomposition_and_saving(call):
    file = io.BytesIO()
    torch.export.save(_export(call, call.bound(2**63), strict=True).run_decompositions(), file)
    file.seek(0)
    assert_same(torch.export.load(file).module()(*call.inputs(9)), call.bound(2**63)(*call.inputs(9)))


@pytest.mark.parametrize("strict", [False, True])
def test_checks_do_not_narrow_an_unbounded_size(strict):
    def function(x):
        keep = kt.keep_mask(x.shape, 0.5, seed=1, shard=kt.Shard(x.shape, (0, 0)))
        return kt.apply_mask(x, keep.to_bool(), 0.5), keep.to_bool()

    shapes = (({0: Dim("rows")},),)
    y, keep = export(Wrapped(function), (torch.ones(3, 9),), dynamic_shapes=shapes, strict=strict).module()(
        torch.ones(7, 9)
    )
    assert_same((y, 2.0 * keep), (kt.dropout(torch.ones(7, 9), seed=1),) * 2)


def test_an_exported_dropout_draws_at_each_run():
    module = export(kt.Dropout(), (torch.ones(99),)).module()
    assert not torch.equal(module(torch.ones(99)), module(torch.ones(99)))


@pytest.mark.needs_torchscript
@pytest.mark.filterwarnings("ignore:.*(torch.jit.trace|trace to be incorrect|in the trace)")
@each("dropout_add", "masked_softmax")
def test_torchscript_traces_the_formulas(call):
    function, inputs = call.bound(training=False), call.inputs(requires_grad=False)
    others = [x.cos() for x in inputs]
    assert_close(torch.jit.trace(function, inputs)(*others), function(*others))


def _to_onnx(model, inputs=(), **options):
    """The node types, and a function that runs the model in ONNX Runtime with its default optimiser."""
    onnxruntime = pytest.importorskip("onnxruntime")
    proto = torch.onnx.export(model, inputs, verbose=False, **options).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())

    def run(*inputs):
        feed = {
            given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), inputs, strict=True)
        }
        return [torch.from_numpy(np.asarray(output)) for output in session.run(None, feed)]

    return [node.op_type for node in proto.graph.node], run


def _all_inputs(calls, n):
    return tuple(x for call in calls for x in call.inputs(n, torch.float32, requires_grad=False))


def _all_at_once(calls, **options):
    """One model for many calls, since each export takes seconds."""

    def function(*inputs):
        remaining = iter(inputs)
        return [call.bound(**options)(*[next(remaining) for _ in call.shapes(2)]) for call in calls]

    return Wrapped(function).eval()


def test_an_eval_model_gives_the_same_in_onnx_runtime():
    calls = [call for call in CALLS if call.name not in ("headless", "sdpa")]  # one attention is slow enough
    model = _all_at_once(calls, training=False)
    shapes = tuple(shape for call in calls for shape in _dynamic_shapes(call.shapes))
    nodes, run = _to_onnx(model, _all_inputs(calls, 5), dynamic_shapes=(shapes,))
    assert "Dropout" not in nodes
    assert_close(run(*_all_inputs(calls, 8)), model(*_all_inputs(calls, 8)))


def test_a_live_dropout_stays_live_in_onnx_runtime():
    names = ("dropout", "return_mask", "keep_mask", "dropout2d", "drop_path", "dropout_linear", "headless")
    calls = [call for call in CALLS if call.name in names]
    inputs = _all_inputs(calls, 16)
    nodes, run = _to_onnx(_all_at_once(calls, seed=None), inputs)
    assert nodes.count("Dropout") == len(calls)
    first, second = run(*inputs), run(*inputs)
    assert not any(torch.equal(a, b) for a, b in zip(first, second, strict=True))
    kept = first[0] != 0
    assert_close(first[0][kept], inputs[0][kept] / 0.6)


def test_a_program_that_was_exported_before_converts_to_onnx():
    x = torch.randn(9, 9)
    model = Wrapped(lambda x: (kt.masked_softmax(x, causal=True), kt.dropout(x), kt.dropout(x, 1.0)))
    _, run = _to_onnx(export(model.eval(), (x,)))
    (y, first, nothing), (_, second, _) = run(x), run(x)
    assert_close(y, kt.masked_softmax(x, causal=True))
    assert not torch.equal(first, second)
    assert_same(nothing, torch.zeros(9, 9))


@pytest.mark.parametrize(
    "keywords", [{"seed": 1}, {"seed": 1, "shard": kt.Shard((9,), (2,))}], ids=["seed", "shard"]
)
def test_onnx_refuses_a_given_seed(keywords):
    with pytest.raises(torch.onnx.OnnxExporterError, match="seed= or shard= cannot be exported to ONNX"):
        _to_onnx(Wrapped(lambda x: kt.dropout(x, **keywords)).eval(), (torch.ones(4),))
