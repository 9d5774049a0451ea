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


@each([families.t5, pytest.param(families.whisper, marks=pytest.mark.stress)])
def test_one_graph(family):
    model, batch = build(family)
    if torch.__version__ < "2.13":  # it cannot trace the deep copy in transformers' cache
        batch = {**batch, "use_cache": False}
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
def test_export_gives_the_stock_models_program(training, strict):
    stock, patched = (
        torch.export.export(change(Block()).train(training), (), BATCH, strict=strict)
        for change in (kb.unpatch, kb.patch)
    )
    assert [node.target for node in patched.graph.nodes if node.op == "call_function"] == [
        node.target for node in stock.graph.nodes if node.op == "call_function"
    ]
    assert torch.equal(output(patched.module(), BATCH), output(stock.module(), BATCH))


def test_a_graph_pass_finds_the_exported_dropout():
    exported = torch.export.export(kb.patch(nn.Dropout()), (torch.ones(64),)).module()
    assert not exported(torch.ones(64)).all()
    for node in exported.graph.find_nodes(op="call_function", target=torch.ops.aten.dropout.default):
        node.update_arg(2, False)  # as `move_exported_model_to_eval` does
    exported.recompile()
    assert torch.equal(exported(torch.ones(64)), torch.ones(64))


def test_a_direct_call_in_a_patched_model_still_exports_as_keepbits():
    program = torch.export.export(kb.patch(nn.Sequential(kb.Dropout())), (torch.ones(64),))
    assert program.graph.find_nodes(op="call_function", target=torch.ops.keepbit.dropout.default)


class Drops(nn.Module):
    def forward(self, x, seed=None):
        return kb.dropout(x, 0.5, seed=seed)


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_a_draw_that_a_memory_budget_would_repeat_is_refused_and_the_advice_works(budget):
    x = torch.ones(256, requires_grad=True)

    def is_right(function, *seed):
        torch.compiler.reset()
        y = torch.compile(function, backend="aot_eager_decomp_partition", fullgraph=True)(x, *seed)
        return torch.equal(*torch.autograd.grad(y.sum(), x), y) and not y.all()

    exported = torch.export.export(Drops(), (x,)).module()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        for function in (exported, lambda x: Drops()(x, torch.randint(2**31, ()))):
            with pytest.raises(RuntimeError, match="activation_memory_budget"):
                is_right(function)
        assert is_right(Drops())
        assert is_right(torch.export.export(Drops(), (x, kb.draw_seed())).module(), kb.draw_seed())
        torch.compile(exported, backend="aot_eager_decomp_partition")(x.detach())


@pytest.mark.filterwarnings("error:under activation_memory_budget")
def test_a_seed_that_is_drawn_outside_a_transform_is_right_under_a_budget():
    def function(x):
        seed = kb.draw_seed()
        return torch.func.grad(lambda x: (kb.dropout(x, 0.5, seed=seed) * x).sum())(x)

    x = torch.ones(256, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        y = torch.compile(function, backend="aot_eager_decomp_partition", fullgraph=True)(x)
    assert torch.equal(*torch.autograd.grad(y.sum(), x), y) and not y.all()


def new_class(breaks=False):
    """A class with code of its own, as each one in a file has."""
    source = f"""
def forward(self, x):
    x = F.dropout(self.drop(x.sin()), 0.1, self.training)
    {"torch._dynamo.graph_break()" if breaks else "pass"}
    return x + F.dropout(self.drop(x), 0.1, self.training)
"""
    namespace = dict(globals())
    exec(source, namespace)
    return type("Layer", (Residual,), {"forward": namespace["forward"]})


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(x)


def like_blocks(change, count, **options):
    model = change(nn.Sequential(*(Residual() for _ in range(count))))
    for block in model:
        block.compile(fullgraph=True, **options)
    return [model]


def many_classes(change, count, **options):
    return [torch.compile(change(new_class()()), fullgraph=True, **options) for _ in range(count)]


def many_broken_classes(change, count, **options):
    layers = [new_class(breaks=True)() for _ in range(count)]
    return [torch.compile(change(nn.Sequential(*layers)), **options)]


def dropouts_of_many_rates_after_a_break(change, count, **options):
    layers = [new_class(breaks=True)(), *(nn.Dropout(rate / 100) for rate in range(1, count + 1))]
    return [torch.compile(change(nn.Sequential(*layers)), **options)]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "compiled",
    [
        like_blocks,
        pytest.param(many_classes, marks=pytest.mark.stress),
        many_broken_classes,
        dropouts_of_many_rates_after_a_break,
    ],
)
@pytest.mark.parametrize(("limit", "count"), [(2, 3), pytest.param(8, 12, marks=pytest.mark.stress)])
def test_as_many_graphs_as_the_stock_model(compiled, training, limit, count):
    """Code that all the layers shared would be compiled `count` times. PyTorch's own limit is 8."""

    def graphs_of(change):
        graphs = []
        torch.compiler.reset()
        with torch._dynamo.config.patch(recompile_limit=limit, fail_on_recompile_limit_hit=True):
            for model in compiled(change, count, backend=lambda graph, _: graphs.append(graph.code) or graph):
                model.train(training)(torch.ones(64, requires_grad=True))
        return graphs

    patched = graphs_of(kb.patch)
    assert len(patched) == len(graphs_of(kb.unpatch))
    assert all("keepbit" in code and "functional.dropout" not in code for code in patched) == training


def test_compiled_code_may_ask_for_a_modules_class():
    class Asks(Residual):
        def forward(self, x):
            is_dropout = isinstance(self.drop, nn.Dropout) and self.drop.__class__.__name__ == "Dropout"
            return super().forward(x) * (is_dropout and type(self.drop) == nn.Dropout)  # noqa: E721

    model, batch = kb.patch(Asks()), {"x": torch.ones(64)}
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(output(compiled, batch), output(model, batch)) and output(model, batch).all()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_seeded_block_gives_compiled_code_the_eager_masks_and_one_graph(checkpointed):
    model, graphs = Block().eval(), []

    def record(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled, results = torch.compile(model, fullgraph=True, backend=record), []
    for function, seed in ((model, 5), (compiled, 5), (compiled, 6)):
        x = BATCH["x"].clone().requires_grad_()
        with kb.mc_dropout(model, seed=seed):
            y = checkpoint(function, x, use_reentrant=False) if checkpointed else function(x)
            results.append((y, *torch.autograd.grad(y.square().sum(), x), function(x)))
    torch.testing.assert_close(results[0], results[1])
    assert not torch.allclose(results[1][0], results[2][0]) and len(graphs) == 1
