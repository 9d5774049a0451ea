"""keepbit's graph layers beside PyTorch Geometric's own."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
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
        result = layer(*args, **kwargs)
        loss = sum(each.sin().sum() for each in torch.utils._pytree.tree_leaves(result) if each.requires_grad)
        results.append(
            (result, torch.autograd.grad(loss, [*inputs, *layer.parameters()], materialize_grads=True))
        )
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
def test_bipartite_graphs_edge_features_and_other_forms_of_edges(name):
    assert_same(*make(name, (6, 4)), (nodes(), nodes(5, 4)), edges(targets=5))
    assert_same(*make(name, edge_dim=2), nodes(), edges(), nodes(40, 2), return_attention_weights=True)
    assert_same(*make(name, edge_dim=2, flow="target_to_source"), nodes(), edges(), nodes(40, 2))
    ours, stock = make(name)
    assert_same(ours, stock, nodes(), pyg.EdgeIndex(edges(), sparse_size=(9, 9)))
    torch.testing.assert_close(ours(nodes(), edges().int()), stock(nodes(), edges()))
    sparse = pyg.utils.to_torch_coo_tensor(edges(), size=9)
    torch.testing.assert_close(ours(nodes(), sparse), stock(nodes(), sparse))


@pytest.mark.parametrize("size", [None, (9, 12)])
def test_targets_with_no_features(size):
    assert_same(*make("GATConv", (6, 6)), (nodes(), None), edges(), size=size)


@each_layer
def test_second_derivatives(name):
    layer = make(name)[0]
    assert torch.autograd.gradgradcheck(lambda x: layer(x, edges()), nodes(), fast_mode=True)


class _Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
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
def test_patching_copies_and_autocast(name):
    stock = make(name)[1].float()
    model, x = keepbit.pyg.patch(kb.patch(nn.ModuleList([copy.deepcopy(stock)]))), nodes().float()
    for layer in (model[0], copy.deepcopy(model[0]), pickle.loads(pickle.dumps(model[0]))):
        assert (
            isinstance(layer, getattr(keepbit.pyg, name))
            and layer.state_dict().keys() == stock.state_dict().keys()
        )
        torch.testing.assert_close(layer(x, edges()), stock(x, edges()))
    with torch.autocast("cpu"):
        torch.testing.assert_close(
            model[0](x, edges()).float(), stock(x, edges()).float(), atol=0.2, rtol=0.05
        )
    assert type(kb.unpatch(keepbit.pyg.unpatch(model))[0]) is type(stock)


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
def test_to_hetero(name):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = getattr(keepbit.pyg, name)(
                (-1, -1), 4, **{} if name == "TransformerConv" else {"add_self_loops": False}
            )

        def forward(self, x, edge_index):
            return self.layer(x, edge_index).relu()

    x = {"paper": nodes().float(), "author": nodes(5, 4).float()}
    links = {("paper", "by", "author"): edges(targets=5), ("author", "of", "paper"): edges(sources=5)}
    model = pyg.nn.to_hetero(Model(), (list(x), list(links)))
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


def test_edge_features_with_an_axis_of_one():
    assert_same(*make("GATConv", edge_dim=4), nodes(), edges(), nodes(40, 4)[:, None])


@pytest.mark.parametrize("weights", [(40, 3), (40, 1), (1, 3)])
@pytest.mark.parametrize("is_pair", [False, True])
def test_propagate_takes_what_pygs_does_from_a_subclass(weights, is_pair):
    rows, alpha = nodes(9, 15).view(9, 3, 5), nodes(*weights)
    x = (rows, rows) if is_pair else rows
    torch.testing.assert_close(
        *(layer.propagate(edges(), x=x, alpha=alpha, size=None) for layer in make("GATConv"))
    )


@each_layer
def test_the_type_under_autocast_is_pygs(name):
    with torch.autocast("cpu"):
        ours, stock = (layer.float()(nodes().float(), edges()) for layer in make(name, bias=False))
    assert ours.dtype == stock.dtype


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
    with _Largest() as largest:
        layer(nodes(), edges(500))
    assert largest.elements < 400 * 3 * 5
    assert_same(layer, stock, nodes(), edges())
