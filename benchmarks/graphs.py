"""Softmax within segments and the three attention layers, beside PyTorch Geometric's."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
import torch_geometric
from torch import Tensor, nn

import keepbit.pyg
import keepbit.torch as kb

from ._training import twin
from .harness import Report, at_least, at_most, check_agreement, duration, held_bytes, megabytes, race, times

NODES, EDGES, FEATURES, HEADS, CHANNELS, P = 50_000, 600_000, 128, 4, 32, 0.6
LAYERS = ("GATConv", "GATv2Conv", "TransformerConv")


def with_hubs(nodes: int, edges: int) -> Tensor:
    """Unsorted. A node's chance to be a target falls as a power of its rank."""
    targets = torch.randperm(nodes)[(torch.rand(edges) ** 3 * nodes).long()]
    return torch.stack([torch.randint(nodes, (edges,)), targets])


def step(forward: Callable[[], Tensor], inputs: list[Tensor]) -> Callable[[], object]:
    with torch.no_grad():
        dy = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), inputs, dy)


def layer_step(layer: nn.Module, *inputs: Tensor) -> Callable[[], object]:
    return step(partial(layer, *inputs), list(layer.parameters()))


def held_by(layer: nn.Module, *inputs: Tensor) -> int:
    return held_bytes(lambda: layer(*inputs).sum())


def both_layers(
    name: str, x: Tensor, edges: Tensor, heads: int, channels: int, features: Tensor | None = None
) -> tuple[nn.Module, nn.Module]:
    edge_dim = None if features is None else features.shape[1]
    stock = getattr(torch_geometric.nn, name)(x.shape[1], channels, heads, dropout=P, edge_dim=edge_dim)
    ours = keepbit.pyg.patch(twin(stock))
    with torch.no_grad():
        check_agreement(name, ours.eval()(x, edges, features), stock.eval()(x, edges, features))
    return ours.train(), stock.train()


def softmax(report: Report) -> None:
    table = report.table(
        "Softmax within segments", ["work", "keepbit", "PyG / keepbit"], "Forward plus backward."
    )
    if table.wants(label := "600,000 edges, 4 heads, 50,000 targets"):
        x, index = torch.randn(EDGES, HEADS, requires_grad=True), with_hubs(NODES, EDGES)[1]
        ours = partial(kb.segment_softmax, x, index, num_segments=NODES)
        theirs = partial(torch_geometric.utils.softmax, x, index, num_nodes=NODES)
        check_agreement("segment_softmax", ours(), theirs())
        result = race({"keepbit": step(ours, [x]), "PyG": step(theirs, [x])})
        table.add(
            label, duration(result.seconds("keepbit")), times(result.ratio("PyG", "keepbit"), at_least(5))
        )


def layers(report: Report) -> None:
    table = report.table(
        "A step of one layer",
        ["layer", "keepbit", "PyG / keepbit", "compiled PyG / keepbit", "keepbit holds", "/ PyG's"],
        "Forward plus backward at p=0.6, on 50,000 nodes and 600,000 unsorted edges with hubs: 128 features "
        "in, and 4 heads of 32. Self loops and all sorting are timed.",
    )
    x, edges = torch.randn(NODES, FEATURES), with_hubs(NODES, EDGES)
    for name in filter(table.wants, LAYERS):
        ours, stock = both_layers(name, x, edges, HEADS, CHANNELS)
        sides = {"keepbit": ours, "PyG": stock, "compiled": torch.compile(twin(stock))}
        result = race({side: layer_step(layer, x, edges) for side, layer in sides.items()}, rounds=3)
        held, stock_held = held_by(ours, x, edges), held_by(stock, x, edges)
        table.add(
            name,
            duration(result.seconds("keepbit")),
            *(times(result.ratio(side, "keepbit"), at_least(5)) for side in ("PyG", "compiled")),
            megabytes(held),
            times(held / stock_held, at_most(0.25)),
        )


def features_and_matrices(report: Report) -> None:
    table = report.table(
        "Edge features and sparse matrices",
        ["layer", "keepbit", "/ PyG", "keepbit holds", "/ PyG's"],
        "Forward plus backward at p=0.6, on 50,000 edges: 64 features in, and 4 heads of 32. The molecules "
        "have 25,000 nodes, and the other graph 5,000, with hubs.",
    )
    edges, bonds = with_hubs(5000, 50_000), torch.randint(25, (2, 50_000)) + torch.arange(50_000) // 50 * 25
    x, atoms, features = torch.randn(5000, 64), torch.randn(25_000, 64), torch.randn(50_000, 6)
    cases = {
        "6 edge features": (x, edges, features),
        "molecules with 6 edge features": (atoms, bonds, features),
        "a CSR matrix": (x, torch_geometric.utils.to_torch_csr_tensor(edges.flip(0), size=5000)),
        "a COO matrix": (x, torch_geometric.utils.to_torch_coo_tensor(edges.flip(0), size=5000)),
    }
    for name, (case, inputs) in product(LAYERS, cases.items()):
        if table.wants(label := f"{name}, {case}"):
            ours, stock = both_layers(name, *inputs[:2], HEADS, CHANNELS, *inputs[2:])
            result = race({"keepbit": layer_step(ours, *inputs), "PyG": layer_step(stock, *inputs)}, rounds=3)
            held = held_by(ours, *inputs)
            table.add(
                label,
                duration(result.seconds("keepbit")),
                times(result.ratio("keepbit", "PyG"), at_most(0.5)),
                megabytes(held),
                times(held / held_by(stock, *inputs), at_most(0.4)),
            )


class CoraNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = torch_geometric.nn.GATConv(1433, 8, heads=8, dropout=P)
        self.second = torch_geometric.nn.GATConv(64, 7, concat=False, dropout=P)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        x = F.elu(self.first(F.dropout(x, P, self.training), edges))
        return self.second(F.dropout(x, P, self.training), edges)


def whole_network(report: Report) -> None:
    table = report.table(
        "A network after one patch",
        ["network", "keepbit", "/ PyG"],
        "Forward plus backward at Cora's size: 1,433 features, 8 heads of 8, and 7 classes. Each layer's "
        "input and weights are dropped at p=0.6.",
    )
    if table.wants(label := "two layers of GATConv"):
        x, edges, stock = torch.rand(2708, 1433), with_hubs(2708, 10_556), CoraNetwork()
        ours = keepbit.pyg.patch(twin(stock))
        check_agreement(label, ours.eval()(x, edges), stock.eval()(x, edges))
        result = race(
            {"keepbit": layer_step(ours.train(), x, edges), "PyG": layer_step(stock.train(), x, edges)}
        )
        table.add(
            label, duration(result.seconds("keepbit")), times(result.ratio("keepbit", "PyG"), at_most(0.25))
        )


def small_graph(report: Report) -> None:
    table = report.table(
        "At Cora's size",
        ["layer", "keepbit", "PyG / keepbit"],
        "2,708 nodes, 10,556 edges, 64 features in, 8 heads of 8.",
    )
    x, edges = torch.randn(2708, 64), with_hubs(2708, 10_556)
    for name in filter(table.wants, LAYERS):
        ours, stock = both_layers(name, x, edges, 8, 8)
        result = race({"keepbit": layer_step(ours, x, edges), "PyG": layer_step(stock, x, edges)}, rounds=15)
        table.add(
            name, duration(result.seconds("keepbit")), times(result.ratio("PyG", "keepbit"), at_least(2.5))
        )


def other_graphs(report: Report) -> None:
    table = report.table(
        "Other edges",
        ["layer", "ten times the edges", "one hub with 90% of them"],
        "As times a step on the graph above.",
    )
    x, usual, hub = torch.randn(NODES, FEATURES), with_hubs(NODES, EDGES), with_hubs(NODES, EDGES)
    hub[1, torch.rand(EDGES) < 0.9] = 0
    graphs = {"usual": usual, "dense": with_hubs(NODES, 10 * EDGES), "hub": hub}
    for name in filter(table.wants, LAYERS):
        layer = getattr(keepbit.pyg, name)(FEATURES, CHANNELS, HEADS, dropout=P)
        result = race({kind: layer_step(layer, x, edges) for kind, edges in graphs.items()}, rounds=3)
        table.add(
            name,
            times(result.ratio("dense", "usual"), at_most(12)),
            times(result.ratio("hub", "usual"), at_most(1.5)),
        )


def run(report: Report) -> None:
    torch.manual_seed(0)
    for measure in (softmax, layers, features_and_matrices, small_graph, whole_network, other_graphs):
        measure(report)
