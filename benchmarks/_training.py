"""One training step of a pretrained model, with stock dropout, keepbit's and none."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

import keepbit.torch as kb

from .harness import Figure, Target, at_most, check_agreement, duration, held_bytes, megabytes, race, times

Batch = Mapping[str, Any]

COLUMNS = ["yardstick", "time: keepbit", "time: stock", "yardstick holds", "held: keepbit", "held: stock"]
TIME_TARGET = at_most(1.08)


def tokens(rows: int, length: int) -> torch.Tensor:
    return torch.randint(1000, 20_000, (rows, length))


def padded_text(rows: int, length: int) -> Batch:
    """Rows that run from the full length down to half of it."""
    lengths = torch.linspace(length, length // 2, rows)
    return {
        "input_ids": tokens(rows, length),
        "attention_mask": (torch.arange(length) < lengths[:, None]).long(),
    }


def text_to_predict(rows: int, length: int) -> Batch:
    ids = tokens(rows, length)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def twin(model: nn.Module) -> nn.Module:
    """A copy that shares the parameters, so that all sides read the same memory."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def loss_of(model: nn.Module, batch: Batch) -> torch.Tensor:
    output = model(**batch)
    if torch.is_tensor(output):
        return output[:, 0].square().mean()
    return output.loss if "loss" in output else output.last_hidden_state[:, 0].float().square().mean()


def _first_tokens(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    return value[:1] if value.is_floating_point() else value[:1, :16].contiguous()


def sides_of(yardstick: nn.Module, stock: nn.Module, batch: Batch) -> dict[str, nn.Module]:
    """Add the patched side, and make sure that it is the same model and that keepbit serves all of it."""
    patched = kb.patch(twin(stock))
    sample = {name: _first_tokens(value) for name, value in batch.items()}
    sites = kb.coverage(patched, **sample)
    if not sites or any(site.served_by != "keepbit" or "not fused" in site.reason for site in sites):
        raise AssertionError(f"keepbit does not serve every site in full:\n{sites}")
    with torch.no_grad():
        check_agreement(
            "the patched model in eval", loss_of(patched.eval(), sample), loss_of(yardstick, sample)
        )
    return {"yardstick": yardstick, "keepbit": patched.train(), "stock": stock.train()}


def time_cells(
    sides: Mapping[str, nn.Module], batch: Batch, rounds: int, target: Target | None
) -> list[Figure]:
    trained = [parameter for parameter in sides["stock"].parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)  # All the work, on weights that stay put.

    def step(model: nn.Module) -> None:
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    steps: dict[str, Callable[[], None]] = {name: partial(step, model) for name, model in sides.items()}
    result = race(steps, rounds=rounds)
    return [
        duration(result.seconds("yardstick")),
        times(result.ratio("keepbit", "yardstick"), target),
        times(result.ratio("stock", "yardstick")),
    ]


def memory_cells(sides: Mapping[str, nn.Module], batch: Batch, target: Target | None) -> list[Figure]:
    held = {name: held_bytes(partial(loss_of, model, batch)) for name, model in sides.items()}
    base = held["yardstick"]
    return [megabytes(base), times(held["keepbit"] / base, target), times(held["stock"] / base)]
