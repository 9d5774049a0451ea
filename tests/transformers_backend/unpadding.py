"""A stock model beside its unpadded copy, and the ways in which they are compared."""

import copy

import torch
from torch.utils.flop_counter import FlopCounterMode

import keepbit.torch as kb
import keepbit.transformers as kt
from tests.transformers_backend import zoo

RIGHT = ("xxxxxxxxxxxx", "xxx.........", "x...........", "xxxxxxx.....")
LEFT = tuple(row[::-1] for row in RIGHT)
HOLES = ("xx..xxx.xxx.", "x.x.........", "xxxxxxx.x..x", "x...........")
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def pair(name, implementation=None, head="", **settings):
    stock = zoo.build(name, implementation, head, **settings)
    return kt.patch(copy.deepcopy(stock), unpad=True), stock


def text(*rows, pad=0):
    """As a tokenizer pads it."""
    batch = zoo.padded(*rows)
    batch["input_ids"].masked_fill_(batch["attention_mask"] == 0, pad)
    return batch | {"use_cache": False}


def results(model, batch, seed=1):
    """Each result, without its padding, and each parameter's gradient."""
    torch.manual_seed(seed)
    mask, found = batch.get("attention_mask"), {}
    for name, value in model(**batch).items():
        for at, each in enumerate(value if isinstance(value, tuple) else [value]):
            if torch.is_tensor(each) and each.is_floating_point():
                is_padded = mask is not None and each.shape[:2] == mask.shape and each.ndim == 3
                found[f"{name}[{at}]"] = each[mask.bool()] if is_padded else each
    loss = sum((each.flatten() * torch.arange(each.numel()).cos()).sum() for each in found.values())
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return found, list(gradients)


def assert_same(actual, expected, tolerance=1e-4):
    """Each tensor by its own size. A gradient that cancels to nothing, as a key's bias does, is rounding."""
    assert actual[0].keys() == expected[0].keys()
    rounding = 1e-6 * max(each.abs().max().item() for each in expected[1])
    for name, value in expected[0].items():
        atol = tolerance * value.abs().max().item()
        torch.testing.assert_close(
            actual[0][name], value, rtol=0, atol=atol, msg=lambda text, name=name: f"{name}: {text}"
        )
    for ours, true in zip(actual[1], expected[1], strict=True):
        torch.testing.assert_close(ours, true, rtol=0, atol=tolerance * true.abs().max().item() + rounding)


def check(model, stock, batch):
    assert_same(results(model, batch), results(stock, batch))


def verdict(model, batch):
    """Who served the first stack of layers, by `coverage`, and why."""
    return next(site[3:] for site in kb.coverage(model, **batch) if site.op == "unpad")


def work(model, *args, **batch):
    """The arithmetic of the linear layers."""
    with FlopCounterMode(display=False) as counter:
        model(*args, **batch)
    counts = counter.get_flop_counts()["Global"]
    return counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)
