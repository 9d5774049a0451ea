"""Patched models under `torch.compile` and `torch.export`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import keepbit.torch as kb
from tests.models import adapters, families
from tests.models.families import build, each
from tests.models.observing import assert_same_step, output, step
from tests.models.test_checkpointing import BATCH, Block, assert_gradient_fits_the_output


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_compiles_to_the_same_step(model, batch, backend="aot_eager", fullgraph=True, **options):
    """Both draw their seeds alike if Inductor is told to, so any site left to PyTorch shows."""
    compiled = torch.compile(model, backend=backend, fullgraph=fullgraph, **options)
    with torch._inductor.config.patch(fallback_random=True):
        assert_same_step(step(compiled, batch), step(model, batch))


@each([families.t5, families.whisper])
def test_one_graph(family):
    model, batch = build(family)
    assert_compiles_to_the_same_step(kb.patch(model), batch, backend="eager")


def test_torch_nn_with_dynamic_shapes():
    layer = kb.patch(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))
    assert_compiles_to_the_same_step(layer, {"src": BATCH["x"]}, dynamic=True)


@pytest.mark.needs_compiler
def test_inductor():
    model = kb.patch(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Dropout1d()))
    assert_compiles_to_the_same_step(model, {"input": BATCH["x"]}, backend="inductor")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_graph(reentrant):
    assert_compiles_to_the_same_step(kb.patch(Block(partial(checkpoint, use_reentrant=reentrant))), BATCH)


def test_lora_under_a_checkpoint_is_fused():
    model, graphs = kb.patch(adapters.two_layers(checkpointed=True)), []

    def record(graph, inputs):
        graphs.extend(part.code for part in graph.modules() if hasattr(part, "code"))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    assert_compiles_to_the_same_step(model, adapters.BATCH, backend=record)
    assert "".join(graphs).count("torch.ops.keepbit.dropout_linear") == 2


def test_each_layer_compiled_on_its_own():
    def stack():
        torch.manual_seed(0)
        return kb.patch(nn.Sequential(nn.Linear(8, 8), Block()))

    model, batch = stack(), {"input": BATCH["x"]}
    model[1].compile(fullgraph=True, backend="eager")
    assert_same_step(step(model, batch), step(stack(), batch))


def test_every_function_is_found_and_tensor_methods_still_trace():
    class Everything(nn.Linear):
        def forward(self, x):
            x = 1 - super().forward(x).unflatten(-1, (2, 4)).split(1)[0]
            x = F.dropout3d(F.dropout2d(x, 0.1), 0.1).flatten(-2) / x.norm() ** 2
            return torch.dropout(F.dropout1d(x, 0.1), 0.1, True)

    assert_compiles_to_the_same_step(kb.patch(Everything(8, 8)), BATCH, backend="eager")


class Broken(nn.Linear):
    def forward(self, x):
        x = F.dropout(super().forward(x))
        torch._dynamo.graph_break()
        return checkpoint(self.tail, F.dropout(x), use_reentrant=True)

    def tail(self, x):
        torch._dynamo.graph_break()
        return torch.compile(lambda x: F.dropout(x), backend="eager")(x)


def test_a_graph_break_loses_no_site_and_no_gradient():
    model = nn.Sequential(Broken(8, 8), nn.Dropout())
    assert_gradient_fits_the_output(torch.compile(kb.patch(model), backend="eager"))
    model[0].tail = F.dropout
    assert_compiles_to_the_same_step(model.float(), {"input": BATCH["x"]}, fullgraph=False)


def test_a_compiled_model_follows_its_mode_and_mc_dropout():
    model, batch = kb.patch(nn.Sequential(nn.Dropout())), {"input": torch.ones(64)}
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    dropped = output(model, batch)
    assert torch.equal(output(compiled, batch), dropped)
    assert torch.equal(output(compiled.eval(), batch), batch["input"])
    with kb.mc_dropout(model):
        assert torch.equal(output(compiled, batch), dropped)
    assert torch.equal(output(compiled, batch), batch["input"])


def test_patch_after_compile():
    model, batch = nn.Sequential(nn.Dropout()), {"input": torch.ones(64)}
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    stock = output(compiled, batch)
    kb.patch(compiled)
    assert torch.equal(output(compiled, batch), output(model, batch))
    assert not torch.equal(output(compiled, batch), stock)
    assert torch.equal(output(kb.unpatch(compiled), batch), stock)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_export(training, strict):
    model = kb.patch(Block()).train(training)
    program = torch.export.export(model, (), BATCH, strict=strict)
    assert ("keepbit" in program.graph_module.code) == training
    torch.testing.assert_close(output(program.module(), BATCH), output(model, BATCH))
