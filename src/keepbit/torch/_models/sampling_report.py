"""Name the chosen dropout that stayed off during a block."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from keepbit.torch._models.blocks import traits
from keepbit.torch._models.blocks.watches import Watch
from keepbit.torch._models.roles import allows_subclass, descends_from, has_forward, stock_class

Watches = Mapping[int, Watch]  # by the module's id


def _is_silent(module: nn.Module, watches: Watches) -> bool:
    """Whether it is a layer that should have drawn, and nothing in it did, or had a reason not to."""
    if not (watches[id(module)].is_dropout or descends_from(type(module), "RNNBase")):
        return False
    below = (watches[id(part)] for part in module.modules() if id(part) in watches)
    return not traits.has_zero_rate(module) and not any(
        watch.drew or watch.saw_zero_rate or not watch.chosen for watch in below
    )


def _kept_its_flag_off(watch: Watch) -> bool:
    """If so, the module may have taken a path that leaves its dropout out."""
    return watch.ran and watch.read_flag_as_off and not (watch.chosen and watch.needs_flag)


def _passes_over(caller: nn.Module, name: str, watches: Watches) -> bool:
    is_used = name.partition(".")[0] in traits.of_class(stock_class(caller)).attributes
    return is_used and id(caller) in watches and _kept_its_flag_off(watches[id(caller)])


def _has_closed_gate(module: nn.Module) -> bool:
    def excuses(value: Any) -> bool:  # a dropout layer under the branch is named in its own right
        return traits.has_zero_rate(value) or (isinstance(value, nn.Module) and traits.is_dropout(value))

    gates = traits.of_class(stock_class(module)).gates
    return any(not any(excuses(getattr(module, name, None)) for name in names) for names in gates)


def _dropped_nothing(module: nn.Module, watches: Watches) -> bool:
    """Though it speaks of dropout where it reads its flag, and has no layer or zero rate to explain that."""
    return (
        traits.of_class(stock_class(module)).speaks_of_dropout
        and not watches[id(module)].drew
        and not traits.has_rate_attribute_of_zero(module)
        and not any(traits.is_dropout(child) or isinstance(child, nn.Identity) for child in module.children())
    )


def _trouble(name: str, module: nn.Module, caller: nn.Module | None, watches: Watches) -> str:
    """`name` is the module's below `caller`, its nearest ancestor that can be called."""
    watch = watches[id(module)]
    if descends_from(type(module), "ScriptModule"):
        is_off = not module.training and "dropout" in str(getattr(module, "graph", ""))
        return "it is TorchScript" if is_off else ""
    if watch.trouble:
        return watch.trouble
    own = traits.of_class(stock_class(module))
    if own.speaks_of_dropout and not allows_subclass(stock_class(module)):
        return "it calls super() with its own class from self, so its own calls may be out of reach"
    if _is_silent(module, watches):
        if watch.ran:
            return "it ran, and drew no mask"
        if watch.is_dropout and (caller is None or _passes_over(caller, name, watches)):
            return "it was not called; its parent may skip it in eval, or use only its rate"
    if _kept_its_flag_off(watch) and (_has_closed_gate(module) or _dropped_nothing(module, watches)):
        return "it drops only in training, and its flag may switch on more than dropout"
    return ""


def warning(model: nn.Module, watches: Watches) -> str:
    """Empty if all went as the block asked."""
    callers: dict[int, tuple[str, nn.Module | None]] = {id(model): ("", None)}
    names_by_trouble: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        prefix, caller = callers[id(module)]
        for child in module.children():
            callers[id(child)] = (
                (f"{name}.".lstrip("."), module) if has_forward(type(module)) else (prefix, caller)
            )
        watch = watches.get(id(module))
        if (
            watch
            and watch.chosen
            and (trouble := _trouble(name.removeprefix(prefix), module, caller, watches))
        ):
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
