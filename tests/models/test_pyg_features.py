"""The graph layers with edge features and with sparse matrices, beside PyTorch Geometric's own."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import keepbit.torch as kb

pyg = pytest.importorskip("torch_geometric")

import keepbit.pyg  # noqa: E402
from tests.models.test_pyg import _Largest, assert_same, each_layer, edges, make, nodes  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CS. tensor support|invariant checks)")

each_layout = pytest.mark.parametrize("layout", ["coo", "csr"])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("keepbit.pyg._blocks._BLOCK_ELEMENTS", 1)


def inputs(count=40, width=2):
    return nodes(), edges(count), nodes(count, width)


def reasons(layer, *args, **kwargs):
    return [site.reason for site in kb.coverage(layer, *args, **kwargs)]


def assert_fused_and_same(ours, stock, *args, **kwargs):
    assert_same(ours, stock, *args, **kwargs)
    assert reasons(ours, *args, **kwargs) == [""]


def without_loops(name):
    return {} if name == "TransformerConv" else {"add_self_loops": False}


@each_layer
@pytest.mark.parametrize("options", [{}, {"concat": False, "bias": False}, {"flow": "target_to_source"}])
@pytest.mark.parametrize("width", [1, 6, 11])
def test_outputs_and_gradients(name, options, width):
    layers = make(name, edge_dim=width, **options)
    assert_fused_and_same(*layers, *inputs(width=width), return_attention_weights=True)


@pytest.mark.parametrize("count", [0, 40])
def test_many_heads_cost_no_product_of_each_with_each(count):
    ours, stock = make("TransformerConv", heads=32, edge_dim=4)
    assert_fused_and_same(ours, stock, *inputs(count, 4), return_attention_weights=True)
    with _Largest() as largest:
        ours(*inputs(count, 4)).sum().backward()
    assert largest.elements < (32 * 5) * (32 * 4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GATConv", {"fill_value": "max", "residual": True, "negative_slope": 0.5}),
        ("GATConv", {"add_self_loops": False, "heads": 1}),
        ("GATv2Conv", {"fill_value": torch.tensor([1.0, -2.0]), "share_weights": True, "negative_slope": -1}),
        ("GATv2Conv", {"add_self_loops": False, "heads": 1}),
        ("TransformerConv", {"beta": True}),
        ("TransformerConv", {"root_weight": False, "heads": 1}),
    ],
)
@pytest.mark.parametrize("count", [0, 40])
def test_each_layers_own_options(name, options, count):
    assert_fused_and_same(*make(name, edge_dim=2, **options), *inputs(count))


@each_layer
def test_other_forms_of_graphs_and_features(name):
    bipartite = (nodes(), nodes(5, 4)), edges(targets=5), nodes(40, 2)
    assert_fused_and_same(*make(name, (6, 4), edge_dim=2), *bipartite)
    layers = make(name, edge_dim=2, **without_loops(name))
    assert_fused_and_same(*layers, nodes(), pyg.EdgeIndex(edges(), sparse_size=(9, 9)), nodes(40, 2))
    assert_fused_and_same(*layers, nodes(), edges(), nodes(2, 40).T)
    assert_fused_and_same(*layers, nodes(), edges(), nodes(1, 2).expand(40, 2).detach())
    assert_fused_and_same(*layers, nodes(0), edges(0), nodes(0, 2))
    # PyG broadcasts these, and `TransformerConv` reads a vector as one edge's features.
    assert_same(*layers, nodes(), edges(), nodes(1, 2))
    assert_same(*layers, nodes(), edges(), nodes(40, 2)[:, None])
    width = 40 if name == "TransformerConv" else 1
    assert_same(*make(name, edge_dim=width), nodes(), edges(), nodes(40, 1)[:, 0])


@each_layer
@pytest.mark.parametrize(
    ("edge_dim", "features"),
    [
        (2, nodes(40, 3)),
        (2, nodes(39, 2)),
        (2, nodes(40, 2).float()),
        (2, edges().T),
        (2, None),
        (None, nodes(40, 5)),
    ],
)
def test_features_that_do_not_fit_get_pygs_answer(name, edge_dim, features):
    outcomes = []
    for layer in make(name, edge_dim=edge_dim, **without_loops(name)):
        try:
            outcomes.append(layer(nodes(), edges(), features).round(decimals=6).tolist())
        except (AssertionError, RuntimeError) as error:
            outcomes.append(repr(error))
    assert outcomes[0] == outcomes[1]


@each_layer
def test_under_the_same_mask_dropout_gives_pygs_results_at_each_new_shape(name, monkeypatch):
    monkeypatch.setattr(nn.functional, "dropout", kb.dropout)
    layers = make(name, edge_dim=2, dropout=0.4)
    for count in (7, 12, 30, 31):
        assert_same(*layers, nodes(count), edges(4 * count, count, count), nodes(4 * count, 2))


@each_layer
def test_a_hub_over_many_blocks_is_as_accurate_as_a_pairwise_sum(name, monkeypatch):
    monkeypatch.undo()
    count, edge_index = 60_000, edges(60_000, 300, 300)
    edge_index[0, :20_000] = edge_index[1, 20_000:] = 0
    (ours, stock), results = make(name, edge_dim=2), []
    for layer, dtype in ((ours.float(), torch.float32), (stock, torch.float64)):
        x = nodes(300).to(dtype)
        out = layer(x, edge_index, nodes(count, 2).to(dtype))
        results.append([out, *torch.autograd.grad(out.square().sum(), x)])
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() < 4 * 2**-23 * wanted.norm()


@each_layer
def test_no_row_is_made_for_each_edge(name):
    for layer, makes_one in zip(make(name, edge_dim=2, dropout=0.6), (False, True), strict=True):
        with _Largest() as largest:
            layer(*inputs(500)).sum().backward()
        assert (largest.elements >= 400 * 3 * 5) == makes_one


@each_layer
def test_second_derivatives_forward_mode_and_transforms(name):
    ours, stock = make(name, edge_dim=2, **without_loops(name))
    (x, edge_index, features), results = inputs(), []
    assert_same(*(_Penalised(layer) for layer in (ours, stock)), x, edge_index, features)
    assert torch.autograd.gradcheck(
        lambda x, features: ours(x, edge_index, features),
        (x, features),
        fast_mode=True,
        check_forward_ad=True,
    )
    for layer in (ours, stock):
        of_features = partial(layer, x, edge_index)
        batch = torch.func.vmap(of_features)(torch.stack([features, -features]))
        jacobian = torch.autograd.functional.jacobian(of_features, features, vectorize=True)
        results.append([batch, jacobian, torch.func.jacrev(of_features)(features)])
    torch.testing.assert_close(*results)


class _Penalised(nn.Sequential):
    """Gives the gradients of its inputs and parameters, as a model of forces does."""

    def forward(self, x, edge_index, features):
        energy = self[0](x, edge_index, features).tanh().sum()
        return torch.autograd.grad(energy, [x, features, *self.parameters()], create_graph=True)


class _Checkpointed(nn.Sequential):
    def forward(self, *args):
        return checkpoint(self[0], *args, use_reentrant=False)


@each_layer
def test_a_checkpoint_replays_the_mask(name):
    layer = keepbit.pyg.patch(make(name, edge_dim=2, dropout=0.5)[0])
    assert_same(_Checkpointed(layer), layer, *inputs())


def test_gatv2_compiles_to_one_graph_that_holds_no_row_for_each_edge():
    torch.compiler.reset()
    ours, stock = make("GATv2Conv", edge_dim=2, add_self_loops=False)
    compiled = torch.compile(keepbit.pyg.patch(ours), backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(compiled, stock, *inputs())
    sizes = []
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        torch.autograd.graph.saved_tensors_hooks(
            lambda each: sizes.append(each.numel()) or each, lambda each: each
        ),
    ):
        compiled(*inputs(500))
    assert max(sizes) < 400 * 3 * 5


class _LowRank(nn.Module):
    """As PEFT's layers, it shows its base's weight."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, None

    def forward(self, rows):
        return self.base(rows) + rows.sum(1, keepdim=True)


class _Halved(torch.Tensor):
    """As a quantised weight, it has a product of its own."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return result / 2 if function is nn.functional.linear else result


def _quantise(layer):
    weight = layer.lin_edge._parameters.pop("weight")
    layer.lin_edge.weight = weight.detach().as_subclass(_Halved)


CHANGES = {
    "hook": lambda layer: layer.lin_edge.register_forward_hook(lambda _, inputs, output: output.tanh()),
    "own forward": lambda layer: setattr(layer.lin_edge, "forward", lambda rows: rows.repeat(1, 8)[:, 1:]),
    "parametrised": lambda layer: parametrizations.spectral_norm(layer.lin_edge),
    "wrapped": lambda layer: setattr(layer, "lin_edge", _LowRank(layer.lin_edge)),
    "bias": lambda layer: setattr(layer, "lin_edge", nn.Linear(2, 15).double()),
    "quantised": _quantise,
}


@each_layer
@pytest.mark.parametrize("change", CHANGES)
def test_a_lin_edge_that_is_more_than_a_product_is_called(name, change):
    ours, stock = make(name, edge_dim=2)
    for layer in (keepbit.pyg.patch(ours), stock):
        torch.manual_seed(0)
        CHANGES[change](layer)
    assert_same(ours, stock, *inputs())
    assert reasons(ours, *inputs()) == ["not fused: lin_edge is hooked, lazy, or no plain linear layer"]


@each_layer
def test_lazy_layers_of_a_heterogeneous_model_fuse_from_their_second_call(name):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = getattr(pyg.nn, name)((-1, -1), 4, edge_dim=-1, **without_loops(name)).double()

        def forward(self, x, edge_index, edge_attr):
            return self.layer(x, edge_index, edge_attr)

    x = {"paper": nodes(), "author": nodes(5, 4)}
    links = {("paper", "by", "author"): edges(targets=5), ("author", "of", "paper"): edges(sources=5)}
    features = dict(zip(links, (nodes(40, 2), nodes(40, 3)), strict=True))
    model = pyg.nn.to_hetero(keepbit.pyg.patch(Network()), (list(x), list(links)))
    first = model(x, links, features)
    torch.testing.assert_close(model(x, links, features), first)
    assert_same(model, keepbit.pyg.unpatch(copy.deepcopy(model)), x, links, features)
    assert reasons(model, x, links, features) == ["", ""]


def matrix(layout, values=None, targets=9):
    """It has a row for each target."""
    convert = getattr(pyg.utils, f"to_torch_{layout}_tensor")
    return convert(edges(targets=min(targets, 7)).flip(0), values, size=(targets, 9))


class _WithValues(nn.Sequential):
    """Takes the matrix's values as a dense tensor, and gives only dense tensors."""

    def forward(self, layout, x, values):
        out, (_, weights) = self[0](x, matrix(layout, values), return_attention_weights=True)
        return out, weights


@each_layer
@each_layout
def test_a_sparse_matrix(name, layout):
    assert_fused_and_same(*make(name), nodes(), matrix(layout))
    assert_fused_and_same(*make(name, (6, 4)), (nodes(), nodes(5, 4)), matrix(layout, targets=5))
    layers, given = make(name, edge_dim=2, **without_loops(name)), matrix(layout)
    assert_fused_and_same(*layers, nodes(), given, nodes(len(given.values()), 2))
    assert_fused_and_same(*map(_WithValues, make(name)), layout, nodes(), torch.rand(40))


@each_layer
@each_layout
def test_a_matrixs_values_are_edge_features_if_they_are_vectors(name, layout):
    class Network(nn.Sequential):
        def forward(self, x, values):
            return self[0](x, matrix(layout, values))

    assert_fused_and_same(*map(Network, make(name, edge_dim=2)), nodes(), nodes(40, 2).detach())
    if layout == "coo":  # PyG can differentiate only these values, and only without its self loops.
        layers = make(name, edge_dim=2, **without_loops(name))
        assert_fused_and_same(*map(Network, layers), nodes(), nodes(40, 2))


@each_layer
@pytest.mark.parametrize("is_matrix", [False, True])
def test_int32_edges_give_what_int64_ones_do(name, is_matrix):
    """PyG's own are no judge: in PyTorch 2.13, `scatter_add` has a wrong gradient under such an index."""

    class Narrowed(nn.Sequential):
        def forward(self, x, given, features):
            if not is_matrix:
                return self[0](x, given.int(), features)
            indices = given.crow_indices().int(), given.col_indices().int()
            return self[0](x, torch.sparse_csr_tensor(*indices, given.values(), given.shape), features)

    ours, stock = make(name, edge_dim=2, **without_loops(name))
    given = matrix("csr") if is_matrix else edges()
    assert_same(Narrowed(ours), stock, nodes(), given, nodes(len(given.values()) if is_matrix else 40, 2))


@each_layer
def test_torch_sparses_matrix(name):
    class Matrix(pyg.typing.SparseTensor):
        """The three methods that PyG calls. torch_sparse itself has no wheels."""

        requires_grad = False

        def __init__(self, stored):
            self.size = stored.size
            self.coo = lambda: (*stored.to_sparse_coo().indices(), stored.values())
            self.csr = lambda: (stored.crow_indices(), stored.col_indices(), stored.values())

    given = Matrix(matrix("csr", nodes(40, 2).detach(), targets=5))
    assert_fused_and_same(
        *make(name, (6, 4), edge_dim=2, **without_loops(name)), (nodes(), nodes(5, 4)), given
    )


@each_layer
def test_a_matrix_that_pyg_refuses_gets_its_error(name):
    for options, given, message in [
        ({}, matrix("csc"), "invalid layout"),
        ({}, matrix("csr", targets=5), "expected size 5"),
        ({}, torch.sparse_coo_tensor(edges(), torch.ones(40), (9, 9)), "uncoalesced"),
        ({"flow": "target_to_source"}, matrix("csr"), "is invalid for message propagation"),
    ]:
        for layer in make(name, **options, **without_loops(name)):
            with pytest.raises((ValueError, RuntimeError), match=message):
                layer(nodes(), given)
