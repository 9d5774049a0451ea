"""Train a graph attention network with PyTorch Geometric's layers and with keepbit's, side by side.

    python examples/graph_attention.py

The graph is Python's own standard library. A node is a function or a class, and it is linked to those that
it names. The task is to tell which package it is in, from the kinds of syntax that it uses and its links.
"""

import argparse
import ast
import collections
import sysconfig
import time
import tokenize
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_geometric
from torch import nn

import keepbit.pyg
import keepbit.torch

PACKAGES = [
    "asyncio",
    "concurrent",
    "email",
    "http",
    "importlib",
    "logging",
    "multiprocessing",
    "unittest",
    "xml",
]


def definitions():
    """Each function and class, with the number of its package."""
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            if "test" not in path.parent.parts[-2:]:
                with tokenize.open(path) as file:
                    nodes = ast.walk(ast.parse(file.read()))
                yield from (
                    (node, label) for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))
                )


def library_graph():
    """The features, the edges and the labels."""
    nodes, labels = zip(*definitions(), strict=True)
    named = collections.defaultdict(list)
    for number, node in enumerate(nodes):
        named[node.name].append(number)
    counts, links = [], set()
    for number, node in enumerate(nodes):
        parts = list(ast.walk(node))
        counts.append(collections.Counter(type(part).__name__ for part in parts))
        for name in {getattr(part, field, None) for part in parts for field in ("id", "attr", "name")}:
            if len(others := named.get(name, ())) <= 8:  # a name such as `__init__` says nothing
                links.update(pair for other in others for pair in [(number, other), (other, number)])
    kinds = sorted(set().union(*counts))
    features = torch.tensor([[count[kind] for kind in kinds] for count in counts]).log1p()
    return features, torch.tensor(sorted(links)).T, torch.tensor(labels)


class Network(nn.Module):
    def __init__(self, layer, features):
        super().__init__()
        self.first = layer(features, 16, heads=8, dropout=0.3)
        self.second = layer(128, 16, heads=8, dropout=0.3)
        self.head = nn.Linear(128, len(PACKAGES))

    def forward(self, x, edges):
        return self.head(F.elu(self.second(F.elu(self.first(x, edges)), edges)))


def train(layer, x, edges, labels, steps):
    """The accuracy on the half of the nodes that is held out, the seconds a step, and the bytes kept."""
    torch.manual_seed(0)
    model, is_known = Network(layer, x.shape[1]), torch.rand(len(labels)) < 0.5
    optimizer, seconds = torch.optim.Adam(model.parameters(), lr=0.01), []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(model(x, edges)[is_known], labels[is_known]).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    saved = keepbit.torch.coverage(model, x, edges).saved_bytes
    with torch.no_grad():
        is_right = model.eval()(x, edges).argmax(1) == labels
    return is_right[~is_known].float().mean().item(), sorted(seconds)[steps // 2], saved


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args().steps
    x, edges, labels = library_graph()
    print(f"{len(x):,} nodes, {edges.shape[1]:,} edges and {len(PACKAGES)} packages\n")
    print(f"{'layers':8} {'accuracy':>9} {'a step':>10} {'kept for backward':>18}")
    for name, layer in (("PyG", torch_geometric.nn.GATConv), ("keepbit", keepbit.pyg.GATConv)):
        accuracy, seconds, saved = train(layer, x, edges, labels, steps)
        print(f"{name:8} {accuracy:>9.1%} {1000 * seconds:>7.1f} ms {saved / 1e6:>15.1f} MB")


if __name__ == "__main__":
    main()
