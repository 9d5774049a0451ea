"""What is traced on one graph must run on another."""

import io

import pytest
import torch
from torch.export import Dim

import keepbit.torch as kb

pyg = pytest.importorskip("torch_geometric")

import keepbit.pyg  # noqa: E402
from tests.models.test_pyg import Network, each_layer, edges, make, nodes  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

SMALL, LARGE = ((nodes(n).detach().float(), edges(5 * n, n, n)) for n in (12, 30))
SHAPES = {0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}


def _in_onnx_runtime(model, content):
    session = pytest.importorskip("onnxruntime").InferenceSession(content)
    return lambda x, edge_index: torch.from_numpy(
        session.run(None, {"x": x.numpy(), "edge_index": edge_index.numpy()})[0]
    )


def traced_onnx(model):
    file, axes = io.BytesIO(), {"x": {0: "nodes"}, "edge_index": {1: "edges"}}
    torch.onnx.export(model, SMALL, file, dynamo=False, input_names=list(axes), dynamic_axes=axes)
    return _in_onnx_runtime(model, file.getvalue())


def onnx(model):
    program = torch.onnx.export(model, SMALL, dynamic_shapes=SHAPES, verbose=False)
    return _in_onnx_runtime(model, program.model_proto.SerializeToString())


def trace(model):
    return torch.jit.trace(model, SMALL)


def export(model, strict=False):
    return torch.export.export(model, SMALL, dynamic_shapes=SHAPES, strict=strict).module()


def strict_export(model):
    return export(model, strict=True)


def fx(model):
    return pyg.nn.fx.symbolic_trace(model)


EXPORTERS = [
    pytest.param(traced_onnx, marks=pytest.mark.needs_torchscript),
    pytest.param(trace, marks=pytest.mark.needs_torchscript),
    onnx,
    export,
    strict_export,
    fx,
]


class WithFeatures(Network):
    def forward(self, x, edge_index):
        return self.layer(self.dropout(x), edge_index, x[edge_index[0], :2]).relu()


@each_layer
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.each_value_once(exporter=export)
def test_a_layer(name, exporter):
    kind, edge_dim = (WithFeatures, 2) if exporter in (onnx, strict_export) else (Network, None)
    ours, stock = (kind(layer).float().eval() for layer in make(name, edge_dim=edge_dim))
    program = exporter(ours if name == "GATv2Conv" else keepbit.pyg.patch(ours))
    torch.testing.assert_close(program(*LARGE), stock(*LARGE))
    if exporter in (export, strict_export):
        assert "keepbit.edge_sum" in program.code and "keepbit.edge_dot" in program.code


def test_gats_commonest_call_in_onnx():
    ours, stock = (Network(layer).float().eval() for layer in make("GATConv"))
    torch.testing.assert_close(onnx(ours)(*LARGE), stock(*LARGE))


class Operators(torch.nn.Module):
    def forward(self, x, edge_index):
        scores = x[edge_index[0], :2]
        weights = (
            kb.segment_softmax(scores, edge_index[1], num_segments=x.shape[0])
            + kb.segment_softmax(scores, edge_index[0])
            + keepbit.pyg.softmax(scores, edge_index[1], num_nodes=x.shape[0])
        )
        offsets = torch.arange(x.shape[0] + 1) * 5
        weights = weights + kb.segment_softmax(scores, offsets=offsets)
        values = x.view(-1, 2, 3)
        more = kb.graph_attention(weights, values, edge_index, num_targets=x.shape[0] + 1)
        return kb.graph_attention(weights, values, edge_index) + more[1:]


@pytest.mark.parametrize("exporter", EXPORTERS[:-1])
def test_the_operators(exporter):
    torch.testing.assert_close(exporter(Operators().eval())(*LARGE), Operators()(*LARGE))


@pytest.mark.needs_torchscript
def test_torchscript_compiles_a_layer_once_it_is_unpatched():
    ours, stock = (Network(layer).float().eval() for layer in make("TransformerConv"))
    with pytest.raises(NotImplementedError, match=r"keepbit\.pyg\.unpatch"):
        torch.jit.script(ours)
    torch.testing.assert_close(torch.jit.script(keepbit.pyg.unpatch(ours))(*LARGE), stock(*LARGE))
