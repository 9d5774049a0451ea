"""Name the chosen dropout that stayed off during a block."""

from collections.abc import Mapping

import torch
from torch import nn

from keepbit.torch._models.roles import descends_from, has_forward, stock_class
from keepbit.torch._models.sampling import traits
from keepbit.torch._models.sampling.watches import Watch

Watches = Mapping[int, Watch]  # by the module's id


def _is_silent(module: nn.Module, watches: Watches) -> bool:
    """Whether it is a layer that should have drawn, and nothing in it did, or had a reason not to."""
    if not (watches[id(module)].is_dropout or descends_from(type(module), "RNNBase")):
        return False
    below = (watches[id(part)] for part in module.modules() if id(part) in watches)
    return not traits.has_zero_rate(module) and not any(
        watch.drew or watch.saw_zero_rate or not watch.chosen for watch in below
    )


def _skips_its_dropout(watch: Watch) -> bool:
    """Whether the module may have taken a path that leaves its dropout out."""
    return watch.ran and watch.read_flag_as_off and not (watch.chosen and watch.needs_flag)


def _trouble(module: nn.Module, caller: Watch | None, watches: Watches) -> str:
    watch = watches[id(module)]
    if isinstance(module, torch.jit.ScriptModule):
        is_off = not module.training and "dropout" in str(getattr(module, "graph", ""))
        return "it is TorchScript" if is_off else ""
    if watch.trouble:
        return watch.trouble
    if _is_silent(module, watches):
        if watch.ran:
            return "it ran, and drew no mask"
        if watch.is_dropout and (caller is None or _skips_its_dropout(caller)):
            return "it was not called; its parent may skip it in eval, or use only its rate"
    if _skips_its_dropout(watch):
        for names in traits.of_class(stock_class(module)).gates:
            values = [getattr(module, name, None) for name in names]
            # A dropout layer under the branch is named in its own right.
            if not any(isinstance(value, nn.Module) or traits.has_zero_rate(value) for value in values):
                return "it drops only in training, and its flag may switch on more than dropout"
    return ""


def warning(model: nn.Module, watches: Watches) -> str:
    """Empty if all went as the block asked."""
    callers: dict[int, Watch | None] = {id(model): None}  # of the nearest ancestor that can be called
    names_by_trouble: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        watch = watches.get(id(module))
        for child in module.children():
            callers[id(child)] = watch if has_forward(type(module)) else callers[id(module)]
        if watch and watch.chosen and (trouble := _trouble(module, callers[id(module)], watches)):
            names_by_trouble.setdefault(trouble, []).append(
                f"{name or 'the model'} ({type(module).__name__})"
            )
    lines = []
    if not any(watch.drew for watch in watches.values()):
        lines.append(
            "mc_dropout drew no mask, so every call gave the same result: the model was not called, or has "
            "no dropout with p above 0 within reach; keepbit.torch.coverage lists its dropout"
        )
    for trouble, names in names_by_trouble.items():
        lines.append(f"mc_dropout could not sample {', '.join(names)} as asked: {trouble}")
    return "\n".join(lines)
