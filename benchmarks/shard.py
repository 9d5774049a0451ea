"""What it costs to drop one box of a larger array: time beside plain dropout, and communication."""

import json
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import keepbit.torch as kb

from .harness import Figure, Report, at_most, check_agreement, duration, race, times

P = 0.1
SEED = 7
ELEMENTS = 2**22
MESH = (2, 2)


def boxes(report: Report) -> None:
    table = report.table(
        "Dropout on a box",
        ["box", "keepbit", "box / plain dropout"],
        "float32, 4M elements cut from the columns of a wider array, beside plain dropout on as many. An "
        "aligned box starts each row on a 32-element word of the mask stream; an odd one starts its rows "
        "at every offset in turn.",
    )
    for width in (4096, 1000, 257, 256, 64, 16):
        x = torch.randn(ELEMENTS // width, width, requires_grad=True)
        placements = {"aligned": ((len(x), 8192), (0, 4096)), "odd": ((2**40, 8191), (2**39, 13))}
        for placement, (whole, (top, left)) in placements.items():
            if not table.wants(label := f"rows of {width}, {placement}"):
                continue
            box = partial(kb.dropout, x, P, seed=SEED, shard=kb.Shard(whole, (top, left)))
            last_rows = kb.Shard(whole, (top + len(x) - 64, 0))
            keep = kb.keep_mask((64, whole[1]), P, seed=SEED, shard=last_rows).to_bool()
            check_agreement("the box", box()[-64:], x[-64:] * keep[:, left : left + width] / (1 - P))
            result = race({"box": box, "plain": partial(kb.dropout, x, P, seed=SEED)})
            target = at_most(1.3) if width >= 256 else at_most(4) if width == 16 else None
            table.add(label, duration(result.seconds("box")), times(result.ratio("box", "plain"), target))


class CollectiveSizes(TorchDispatchMode):
    """Lists the bytes handed to each collective."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor then runs, and its own collectives come back here.
        if "c10d" in operator.namespace and "wait" not in operator.name() and "wrap" not in operator.name():
            self.sizes.append(sum(x.nbytes for x in tree_leaves(args) if isinstance(x, torch.Tensor)))
        return operator(*args, **(kwargs or {}))


def record_collectives(rank: int, folder: Path, seeds: dict[str, int | None]) -> None:
    """One rank's part. Rank 0 writes down the bytes of each collective in a forward and backward pass."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=MESH[0] * MESH[1], rank=rank)
    mesh = init_device_mesh("cpu", MESH)
    x, dy = (DTensor.from_local(torch.randn(64, 64), mesh, [Shard(0), Shard(1)]) for _ in range(2))
    x.requires_grad_()
    sizes = {}
    for label, seed in seeds.items():
        with CollectiveSizes() as collectives:
            torch.autograd.grad(kb.dropout(x, P, seed=seed), x, dy)
        sizes[label] = collectives.sizes
    if rank == 0:
        (folder / "sizes.json").write_text(json.dumps(sizes))
    dist.destroy_process_group()


def communication(report: Report) -> None:
    table = report.table(
        "Communication for a DTensor",
        ["seed", "collectives", "largest, in bytes"],
        "Dropout forward and backward, on four processes in a 2 x 2 mesh.",
    )
    seeds = {label: seed for label, seed in {"given": SEED, "drawn": None}.items() if table.wants(label)}
    if not seeds:
        return
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(record_collectives, (Path(folder), seeds), nprocs=MESH[0] * MESH[1])
        recorded = json.loads(Path(folder, "sizes.json").read_text())
    for label, sizes in recorded.items():
        count = Figure(len(sizes), target=at_most(len(MESH) if label == "drawn" else 0))
        table.add(label, count, Figure(max(sizes), target=at_most(8)) if sizes else None)


def run(report: Report) -> None:
    torch.manual_seed(0)
    boxes(report)
    communication(report)
