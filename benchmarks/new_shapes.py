"""Work in which no shape comes twice, as with real batches, graphs and decoding."""

import random
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import keepbit.torch as kb
from keepbit._strides.replay import prepared

from ._training import twin
from .harness import Race, Report, at_most, check_agreement, duration, race, times

P = 0.1


def forgetful(step: Callable[[], object]) -> Callable[[], object]:
    """A timed run takes more steps than there are shapes, so each step starts with none remembered."""

    def run() -> object:
        prepared.cache_clear()
        return step()

    return run


def steps_over(batches: list[tuple], step: Callable[..., object]) -> Callable[[], object]:
    """Each call takes the same batches, so that both sides do the same work in every sample."""
    each = [forgetful(lambda batch=batch: step(*batch)) for batch in batches]
    return lambda: [run() for run in each]


def training_race(stock: nn.Module, patched: nn.Module, batches: list[tuple]) -> tuple[Race, int]:
    parameters = list(stock.parameters())
    check_agreement("the patched model", patched.eval()(*batches[0]), stock.eval()(*batches[0]))

    def step(model: nn.Module) -> Callable[..., object]:
        return lambda *batch: torch.autograd.grad(model(*batch).square().sum(), parameters)

    models = {"keepbit": patched.train(), "stock": stock.train()}
    return race({name: steps_over(batches, step(model)) for name, model in models.items()}), len(batches)


def encoder_layer() -> tuple[Race, int]:
    stock = nn.TransformerEncoderLayer(64, 4, 256, dropout=P, batch_first=True)
    lengths = random.Random(0).sample(range(16, 65), 49)
    return training_race(stock, kb.patch(twin(stock)), [(torch.randn(8, n, 64),) for n in lengths])


def gat_layer(degree: int) -> tuple[Race, int]:
    from torch_geometric.nn import GATConv

    import keepbit.pyg

    stock, sizes = GATConv(32, 16, heads=4, dropout=P), range(570, 630, 2)
    graphs = [(torch.randn(n, 32), torch.randint(n, (2, degree * n + n % 7))) for n in sizes]
    return training_race(stock, keepbit.pyg.patch(twin(stock)), graphs)


def growing_cache() -> tuple[Race, int]:
    q, (k, v) = torch.randn(1, 8, 1, 64), torch.randn(2, 1, 8, 1100, 64)
    caches = [(q, k[:, :, :n], v[:, :, :n]) for n in range(1000, 1100)]
    check_agreement("attention", kb.attention(*caches[0]), F.scaled_dot_product_attention(*caches[0]))
    functions = {"keepbit": kb.attention, "stock": F.scaled_dot_product_attention}
    return race({name: steps_over(caches, each) for name, each in functions.items()}), len(caches)


def generation() -> tuple[Race, int]:
    from transformers import AutoModelForCausalLM

    import keepbit.transformers

    keepbit.transformers.register()
    stock = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    ours, prompt, tokens = twin(stock), torch.randint(1000, (1, 64)), 16
    ours.set_attn_implementation("keepbit")

    def generate(model: nn.Module) -> Callable[[], object]:
        settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
        return forgetful(lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings))

    return race({"keepbit": generate(ours), "stock": generate(stock)}), tokens


WORK = {
    "a patched encoder layer of width 64, 8 rows of 16 to 64 tokens": (encoder_layer, 1.4),
    "`GATConv` on about 600 nodes, 2 edges a node": (partial(gat_layer, 2), 1.1),
    "`GATConv` on about 600 nodes, 5 edges a node": (partial(gat_layer, 5), 1.1),
    "one query against a cache that grows from 1,000 keys, forward": (growing_cache, 1.5),
    '`generate` with SmolLM2-135M, beside `"sdpa"`': (generation, 1.0),
}


def run(report: Report) -> None:
    table = report.table(
        "A new shape at each step",
        ["work", "keepbit, a step", "keepbit / stock"],
        "float32, forward plus backward at p=0.1 unless the row says otherwise. keepbit forgets every shape "
        "before each step, or for `generate` before each text, and keeps what it knows of kinds of layout.",
    )
    for label in filter(table.wants, WORK):
        measure, target = WORK[label]
        result, steps = measure()
        ratio = times(result.ratio("keepbit", "stock"), at_most(target))
        table.add(label, duration(result.seconds("keepbit") / steps), ratio)
