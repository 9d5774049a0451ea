"""Softmax within segments and the three attention layers, beside PyTorch Geometric's."""

from collections.abc import Callable
from functools import partial

import torch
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


def layer_step(layer: nn.Module, x: Tensor, edges: Tensor) -> Callable[[], object]:
    return step(partial(layer, x, edges), list(layer.parameters()))


def both_layers(
    name: str, x: Tensor, edges: Tensor, heads: int, channels: int
) -> tuple[nn.Module, nn.Module]:
    stock = getattr(torch_geometric.nn, name)(x.shape[1], channels, heads, dropout=P)
    ours = keepbit.pyg.patch(twin(stock))
    with torch.no_grad():
        check_agreement(name, ours.eval()(x, edges), stock.eval()(x, edges))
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
        held, stock_held = (held_bytes(lambda layer=layer: layer(x, edges).sum()) for layer in (ours, stock))
        table.add(
            name,
            duration(result.seconds("keepbit")),
            *(times(result.ratio(side, "keepbit"), at_least(5)) for side in ("PyG", "compiled")),
            megabytes(held),
            times(held / stock_held, at_most(0.25)),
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
    for measure in (softmax, layers, small_graph, other_graphs):
        measure(report)
