"""keepbit's graph layers beside PyTorch Geometric's own."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode

import keepbit.torch as kb

pyg = pytest.importorskip("torch_geometric")

import keepbit.pyg  # noqa: E402

each_layer = pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])


def make(name, channels=6, **options):
    """keepbit's layer and PyG's, with the same weights."""
    torch.manual_seed(0)
    ours, stock = (
        getattr(home, name)(channels, 5, **{"heads": 3} | options).double() for home in (keepbit.pyg, pyg.nn)
    )
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.5)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def nodes(count=9, size=6):
    return torch.randn(
        count, size, dtype=torch.float64, generator=torch.Generator().manual_seed(count), requires_grad=True
    )


def edges(count=40, sources=7, targets=7):
    """With repeats and self loops. Of nine nodes, the last two are lone."""
    generator = torch.Generator().manual_seed(1)
    return torch.stack([torch.randint(size, (count,), generator=generator) for size in (sources, targets)])


def assert_same(ours, stock, *args, **kwargs):
    inputs = [
        each
        for each in torch.utils._pytree.tree_leaves((args, kwargs))
        if getattr(each, "requires_grad", False)
    ]
    results = []
    for layer in (ours, stock):
        torch.manual_seed(0)
        result = layer(*args, **kwargs)
        loss = sum(each.sin().sum() for each in torch.utils._pytree.tree_leaves(result) if each.requires_grad)
        # Scaling by a power of two is exact, and shows a small gradient that is lost.
        gradients = torch.autograd.grad(loss / 2**60, [*inputs, *layer.parameters()], materialize_grads=True)
        results.append((result, [each * 2**60 for each in gradients]))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@each_layer
@pytest.mark.parametrize(
    "options",
    [{}, {"concat": False, "bias": False}, {"heads": 1}, {"flow": "target_to_source"}, {"aggr": "max"}],
)
@pytest.mark.parametrize("weights", [None, True])
def test_outputs_and_gradients(name, options, weights):
    assert_same(*make(name, **options), nodes(), edges(), return_attention_weights=weights)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GATConv", {"add_self_loops": False, "residual": True, "negative_slope": 0.5}),
        ("GATv2Conv", {"add_self_loops": False, "residual": True, "share_weights": True}),
        ("TransformerConv", {"beta": True}),
    ],
)
@pytest.mark.parametrize("count", [0, 40])
def test_each_layers_own_options(name, options, count):
    assert_same(*make(name, **options), nodes(), edges(count))


@each_layer
def test_bipartite_graphs_and_other_forms_of_edges(name):
    assert_same(*make(name, (6, 4)), (nodes(), nodes(5, 4)), edges(targets=5))
    ours, stock = make(name)
    assert_same(ours, stock, nodes(), pyg.EdgeIndex(edges(), sparse_size=(9, 9)))
    torch.testing.assert_close(ours(nodes(), edges().int()), stock(nodes(), edges()))


@pytest.mark.parametrize("size", [None, (9, 12)])
def test_targets_with_no_features(size):
    assert_same(*make("GATConv", (6, 6)), (nodes(), None), edges(), size=size)


@each_layer
def test_a_graph_of_many_chunks_with_a_hub(name):
    edge_index = edges(15_000, 300, 300)
    edge_index[0, :6000] = edge_index[1, 6000:] = 0
    assert_same(*make(name), nodes(300), edge_index)


@each_layer
def test_under_the_same_mask_dropout_gives_pygs_results(name, monkeypatch):
    monkeypatch.setattr(nn.functional, "dropout", kb.dropout)
    assert_same(*make(name, dropout=0.4), nodes(), edges(), return_attention_weights=True)
    assert_same(*make(name, dropout=0.4), nodes(), edges())


@each_layer
def test_small_scores_are_not_lost(name):
    differences = []
    for layer in make(name, bias=False):
        weights = layer(
            nodes() * (2e-6 if name == "TransformerConv" else 1e-11), edges(), return_attention_weights=True
        )[1]
        differences.append(weights[1] - pyg.utils.softmax(0 * weights[1], weights[0][1]))
    assert (differences[0] - differences[1]).norm() < 1e-3 * differences[1].norm()


@each_layer
def test_second_derivatives(name):
    layer = make(name)[0]
    assert torch.autograd.gradgradcheck(lambda x: layer(x, edges()), nodes(), fast_mode=True)


class _Largest(TorchDispatchMode):
    elements, names = 0, ()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        self.names += (operator.name(),)
        return result


@each_layer
def test_no_row_is_made_for_each_edge(name):
    for layer, makes_one in zip(make(name, dropout=0.6), (False, True), strict=True):
        with _Largest() as largest:
            layer(nodes(), edges(500)).sum().backward()
        assert (largest.elements >= 400 * 3 * 5) == makes_one


@each_layer
def test_dropout_is_keepbits_and_the_weights_come_as_in_pyg(name):
    layer, x = make(name, dropout=0.5)[0], nodes()
    _, (_, weights) = layer(x, edges(), return_attention_weights=True)
    assert (weights == 0).any() == (name != "TransformerConv")
    assert [(site.p, site.served_by) for site in kb.coverage(layer, x, edges())] == [(0.5, "keepbit")]
    with kb.mc_dropout(layer.eval()):
        assert not torch.equal(layer(x, edges()), layer(x, edges()))
    assert torch.equal(layer(x, edges()), layer(x, edges()))


@each_layer
def test_what_must_see_each_message_gets_pygs_own_code(name):
    layers = make(name)
    for layer in layers:
        layer.register_message_forward_hook(lambda module, inputs, output: output * 2)
    assert_same(*layers, nodes(), edges())
    layers = make(name)
    for layer in layers:
        pyg.explain.algorithm.utils.set_masks(layer, torch.linspace(-1, 1, 40).double(), edges())
    torch.testing.assert_close(*(layer(nodes(), edges()) for layer in layers))

    class Doubled(type(layers[0])):
        def update(self, inputs):
            return 2 * inputs

    doubled = Doubled(
        6, 5, heads=3, **{"root_weight" if name == "TransformerConv" else "bias": False}
    ).double()
    plain = copy.copy(doubled)
    plain.__class__ = type(layers[0])
    torch.testing.assert_close(doubled(nodes(), edges()), 2 * plain(nodes(), edges()))


@each_layer
def test_an_edge_out_of_range_is_refused(name):
    with pytest.raises(ValueError, match="edge_index holds 9"):
        make(name)[0](nodes(), torch.tensor([[0, 9], [1, 2]]))


@each_layer
def test_patching_and_copies(name):
    stock = make(name)[1].float()
    model, x = keepbit.pyg.patch(kb.patch(nn.ModuleList([copy.deepcopy(stock)]))), nodes().float()
    for layer in (model[0], copy.deepcopy(model[0]), pickle.loads(pickle.dumps(model[0]))):
        assert (
            isinstance(layer, getattr(keepbit.pyg, name))
            and layer.state_dict().keys() == stock.state_dict().keys()
        )
        torch.testing.assert_close(layer(x, edges()), stock(x, edges()))
    assert [type(each) for each in keepbit.pyg.unpatch(model)[0].modules()] == list(
        map(type, stock.modules())
    )


def _results_and_gradients(layer, count, dtype, is_cast=False):
    """By name. The loss is linear, so every type gets the same gradient of the output."""
    layer, x, edge_index = copy.deepcopy(layer).to(dtype), nodes(count).to(dtype), edges(200, count, count)
    features = layer.edge_dim and nodes(200, layer.edge_dim).detach().to(dtype).requires_grad_()
    with torch.autocast("cpu", enabled=is_cast):
        plain = layer(x, edge_index, features)
        out, (_, weights) = layer(x, edge_index, features, return_attention_weights=True)
    weights.retain_grad()
    x.retain_grad()
    ((plain + out) * nodes(count, 15).detach().bfloat16()).sum().backward()
    gradients = {name: each.grad for name, each in layer.named_parameters()}
    gradients |= {"dfeatures": features.grad} if layer.edge_dim else {}
    return {
        "plain": plain,
        "out": out,
        "weights": weights,
        "dweights": weights.grad,
        "dx": x.grad,
    } | gradients


@each_layer
@pytest.mark.parametrize("is_cast", [False, True], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("edge_dim", [None, 4])
@pytest.mark.each_value_once
def test_in_bfloat16_each_tensor_has_pygs_type_and_accuracy(name, is_cast, edge_dim):
    """The median over several graphs, since one leaky ReLU whose sign is rounded away can rule an error."""
    layers, dtype = make(name, bias=False, edge_dim=edge_dim), torch.float32 if is_cast else torch.bfloat16
    errors = {}
    for count in range(30, 37):
        exact = _results_and_gradients(layers[1], count, torch.float64)
        both = [_results_and_gradients(layer, count, dtype, is_cast) for layer in layers]
        for key, wanted in exact.items():
            assert both[0][key].dtype == both[1][key].dtype, key
            errors.setdefault(key, []).append([(each[key] - wanted).norm() / wanted.norm() for each in both])
    for key, pairs in errors.items():
        error, stock_error = torch.tensor(pairs).median(0).values
        assert error < 1.5 * stock_error < 0.15, key


def is_fused(model, *inputs):
    with _Largest() as largest:
        model(*inputs or (nodes(), edges(500)))
    return largest.elements < 400 * 3 * 5


class Network(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.dropout, self.layer = nn.Dropout(0.25), layer

    def forward(self, x, edge_index):
        return self.layer(self.dropout(x), edge_index).relu()


@each_layer
@pytest.mark.parametrize(
    "patches", [[keepbit.pyg.patch], [keepbit.pyg.patch, kb.patch], [kb.patch, keepbit.pyg.patch]]
)
def test_neither_patch_costs_the_others_gain(name, patches):
    model = Network(make(name, dropout=0.5)[1])
    classes = list(map(type, model.modules()))
    for patch in patches:
        assert patch(model) is model
    assert is_fused(model)
    sites = [(site.module, site.served_by, site.reason) for site in kb.coverage(model, nodes(), edges())]
    assert sites == [("dropout", "keepbit", ""), ("layer", "keepbit", "")]
    with kb.mc_dropout(model.eval()):
        assert is_fused(model)
    assert all(type(a) is b for a, b in zip(keepbit.pyg.unpatch(model).modules(), classes, strict=True))


@each_layer
@pytest.mark.parametrize("p", [0.0, 0.5])
def test_coverage_lists_each_layer_and_says_why_one_is_not_fused(name, p):
    def rows(layer, edge_index):
        return [(site.p, site.served_by, site.reason) for site in kb.coverage(layer, nodes(), edge_index)]

    layer = make(name, dropout=p)[0]
    assert rows(layer, edges()) == [(p, "keepbit", "")]
    assert rows(layer, pyg.utils.to_torch_coo_tensor(edges(), size=9)) == [(p, "keepbit", "")]
    reason = "not fused: the aggregation is not the sum"
    assert rows(make(name, dropout=p, aggr="max")[0], edges()) == [(p, "torch", reason)]
    keepbit.pyg.patch(layer).aggr_module.register_forward_hook(_double_output)
    reason = "not fused: a hook needs to see the messages"
    assert rows(layer, edges()) == [(p, "keepbit" if p else "torch", reason)]


def test_patching_frees_a_large_graphs_dropped_weights():
    layer, inputs = make("GATConv", dropout=0.5)[0], (nodes(), edges(2**19))
    before = kb.coverage(layer, *inputs).saved_bytes
    assert kb.coverage(keepbit.pyg.patch(layer), *inputs).saved_bytes < before - 2**18 * 3 * 8


def test_patching_keeps_attention_always():
    model = kb.patch(nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0), attention="always")
    with _Largest() as largest:
        keepbit.pyg.patch(model)(torch.ones(3, 1, 4))
    assert any("keepbit" in name for name in largest.names)


def _double_inputs(module, inputs):
    return (
        (2 * inputs[0], *inputs[1:])
        if inputs and torch.is_tensor(inputs[0]) and inputs[0].is_floating_point()
        else None
    )


def _double_output(module, inputs, output):
    return 2 * output


def _double_gradients(module, gradients, *_):
    return tuple(None if each is None else 2 * each for each in gradients)


def _own_forward(layer):
    forward = layer.aggr_module.forward
    layer.aggr_module.forward = lambda *args, **kwargs: 2 * forward(*args, **kwargs)


def _own_reduce(layer):
    reduce = layer.aggr_module.reduce
    layer.aggr_module.reduce = lambda *args, **kwargs: 2 * reduce(*args, **kwargs)


HOOKS = {
    "aggregation": lambda layer: layer.aggr_module.register_forward_hook(_double_output),
    "before aggregation": lambda layer: layer.aggr_module.register_forward_pre_hook(_double_inputs),
    "its backward": lambda layer: layer.aggr_module.register_full_backward_hook(_double_gradients),
    "before that": lambda layer: layer.aggr_module.register_full_backward_pre_hook(_double_gradients),
    "its own forward": _own_forward,
    "its own reduce": _own_reduce,
    "propagate": lambda layer: layer.register_propagate_forward_hook(_double_output),
    "aggregate": lambda layer: layer.register_aggregate_forward_hook(_double_output),
    "edge_update": lambda layer: layer.register_edge_update_forward_hook(_double_output),
    "projections": lambda layer: [
        child.register_forward_hook(_double_output) for child in layer.children() if hasattr(child, "weight")
    ],
}


@each_layer
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_acts_as_on_pygs_layer(name, hook):
    ours, stock = make(name)
    for layer in (keepbit.pyg.patch(ours), stock):
        HOOKS[hook](layer)
    assert_same(ours, stock, nodes(), edges())
    assert is_fused(ours) == (hook == "projections")


@each_layer
def test_a_global_hook_and_a_replaced_method_act_too(name, monkeypatch):
    ours, stock = make(name)
    with nn.modules.module.register_module_forward_hook(_double_output):
        assert_same(ours, stock, nodes(), edges())
    assert is_fused(ours)
    monkeypatch.setattr(type(stock), "update", lambda self, inputs: 2 * inputs)
    assert_same(ours, stock, nodes(), edges())


@each_layer
@pytest.mark.parametrize(("count", "edge_dim"), [(40, None), (40, 2), (0, 2)])
@pytest.mark.parametrize("unhooked", [None, "lin_edge"])
def test_submodules_are_called_in_pygs_order(name, count, edge_dim, unhooked):
    options = {"beta": True} if name == "TransformerConv" else {"residual": True, "add_self_loops": False}
    logs = []
    for layer in make(name, edge_dim=edge_dim, **options):
        logs.append(log := [])
        for parameter in [key for key, _ in layer.named_parameters(recurse=False)]:
            parametrize.register_parametrization(layer, parameter, nn.Identity())
        for key, module in layer.named_modules():
            if key not in ("aggr_module", unhooked):
                module.register_forward_pre_hook(lambda *_, key=key, log=log: log.append(key))
        layer(nodes(), edges(count), edge_dim and nodes(count, edge_dim))
    assert logs[0] == logs[1]


def test_a_layer_works_before_any_of_pygs_has_been_made():
    script = """
import torch, keepbit.pyg
torch.manual_seed(0)
first = keepbit.pyg.GATv2Conv(2, 3, edge_dim=1)
torch.manual_seed(0)
assert torch.equal(first.att, keepbit.pyg.GATv2Conv(2, 3, edge_dim=1).att)
assert first(torch.ones(2, 2), torch.tensor([[0], [1]]), torch.ones(1, 1)).shape == (2, 3)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@each_layer
def test_it_compiles_to_one_graph(name):
    torch.compiler.reset()
    ours, stock = make(name, **{} if name == "TransformerConv" else {"add_self_loops": False})
    assert_same(
        torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True), stock, nodes(), edges()
    )


@each_layer
@pytest.mark.parametrize(
    "patch", [lambda model: model, kb.patch, keepbit.pyg.patch], ids=["plain", "torch", "pyg"]
)
def test_to_hetero(name, patch):
    options = {} if name == "TransformerConv" else {"add_self_loops": False}
    network = patch(Network(getattr(keepbit.pyg, name)((-1, -1), 4, **options)))
    x = {"paper": nodes().float(), "author": nodes(5, 4).float()}
    links = {("paper", "by", "author"): edges(targets=5), ("author", "of", "paper"): edges(sources=5)}
    model = pyg.nn.to_hetero(network, (list(x), list(links))).eval()
    out = model(x, links)
    assert isinstance(model.layer["paper__by__author"], getattr(keepbit.pyg, name))
    torch.testing.assert_close(out, keepbit.pyg.unpatch(model)(x, links))


@pytest.mark.parametrize(("shape", "dim"), [((6,), 0), ((6, 3), 0), ((2, 6, 3), 1), ((3, 6), -1)])
def test_softmax(shape, dim):
    x, index = torch.randn(shape), torch.tensor([0, 0, 1, 3, 3, 3])
    expected = pyg.utils.softmax(x, index, dim=dim)
    for groups in (
        {"index": index},
        {"index": index, "num_nodes": 9},
        {"ptr": torch.tensor([0, 2, 3, 3, 6])},
    ):
        torch.testing.assert_close(keepbit.pyg.softmax(x, dim=dim, **groups), expected)


@pytest.mark.parametrize("weights", [(40, 3), (40, 1), (1, 3)])
@pytest.mark.parametrize("is_pair", [False, True])
def test_propagate_takes_what_pygs_does_from_a_subclass(weights, is_pair):
    rows, alpha = nodes(9, 15).view(9, 3, 5), nodes(*weights)
    x = (rows, rows) if is_pair else rows
    torch.testing.assert_close(
        *(layer.propagate(edges(), x=x, alpha=alpha, size=None) for layer in make("GATConv"))
    )


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@each_layer
def test_a_subclass_with_a_step_of_its_own_keeps_sources_and_targets_apart(name, flow):
    ours, stock = make(name, flow=flow)

    class Unchanged(type(ours)):
        def update(self, inputs):
            return inputs

    ours.__class__ = Unchanged
    assert_same(ours, stock, nodes(), edges())
    assert_same(ours, stock, (nodes(), nodes().flip(0)), edges())


@each_layer
@pytest.mark.parametrize("is_patched_later", [False, True])
def test_a_layer_is_fused_again_once_it_has_been_explained(name, is_patched_later):
    ours, stock = make(name)
    layer = copy.deepcopy(stock) if is_patched_later else ours
    pyg.explain.algorithm.utils.set_masks(layer, torch.ones(40).double(), edges())
    pyg.explain.algorithm.utils.clear_masks(layer)
    if is_patched_later:
        keepbit.pyg.patch(layer)
    assert is_fused(layer)
    assert_same(layer, stock, nodes(), edges())


@each_layer
def test_a_layer_may_be_swapped_while_it_is_explained_or_decomposed(name):
    stock = make(name)[1]
    layer = copy.deepcopy(stock)
    for each in (layer, stock):
        pyg.explain.algorithm.utils.set_masks(each, torch.linspace(-1, 1, 40).double(), edges())
    for swap in (keepbit.pyg.patch, keepbit.pyg.unpatch):
        assert_same(swap(layer), stock, nodes(), edges())
    pyg.explain.algorithm.utils.clear_masks(keepbit.pyg.patch(layer))
    layer.decomposed_layers = 2
    layer.decomposed_layers = 1
    assert is_fused(layer)
