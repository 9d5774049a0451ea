"""Name the chosen dropout that stayed off during a block."""

from collections.abc import Mapping

from torch import nn

from keepbit.torch._patching.code import allows_subclass
from keepbit.torch._patching.roles import descends_from, has_forward, stock_class
from keepbit.torch._patching.watches import Watch

Watches = Mapping[int, Watch]  # by the module's id


def _is_silent(layer: nn.Module, watches: Watches) -> bool:
    """Whether nothing in a dropout layer drew, or had a reason not to."""
    rates = (value for name, value in vars(layer).items() if name in ("p", "rate") or "drop" in name)
    below = (watches[id(part)] for part in layer.modules() if id(part) in watches)
    return not any(type(rate) in (int, float) and rate == 0 for rate in rates) and not any(
        watch.drew or watch.saw_zero_rate or not watch.chosen for watch in below
    )


def _trouble(module: nn.Module, caller: Watch | None, watches: Watches) -> str:
    """`caller` watched the module's nearest ancestor that can be called."""
    watch = watches[id(module)]
    if descends_from(type(module), "ScriptModule"):
        is_off = not module.training and "dropout" in str(getattr(module, "graph", ""))
        return "it is TorchScript" if is_off else ""
    if watch.traits.dropouts["forward"] and not allows_subclass(stock_class(module)):
        return "it calls super() with its own class from self, so its own calls may be out of reach"
    if watch.trouble or not (watch.is_dropout and _is_silent(module, watches)):
        return watch.trouble
    if watch.ran:
        return "it ran, and drew no mask"
    if caller is None or (
        caller.ran and caller.read_flag_as_off and not (caller.chosen and caller.traits.needs_flag)
    ):
        return "it was not called; its parent may skip it in eval, or use only its rate"
    return ""


def warning(model: nn.Module, watches: Watches) -> str:
    """Empty if all went as the block asked."""
    callers: dict[int, Watch | None] = {id(model): None}
    names_by_trouble: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        watch, caller = watches.get(id(module)), callers[id(module)]
        callers |= dict.fromkeys(map(id, module.children()), watch if has_forward(type(module)) else caller)
        if watch and watch.chosen and (trouble := _trouble(module, caller, watches)):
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
