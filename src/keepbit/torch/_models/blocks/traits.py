"""What a class's code does with `training`, read from its bytecode, since source may be missing.

This decides only whether to turn the flag on, and what to warn of. Whether a mask was drawn is observed.
"""

import dis
import functools
import inspect
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from keepbit.torch._models.roles import descends_from, own_methods

_DROPOUT = re.compile(r"(?<!mc_)dropout|(^|_|p)drop(_?(p|prob|rate))?\d*$|scaled_dot_product", re.IGNORECASE)
_ATTENTION_CLASS = re.compile("attention|attn", re.IGNORECASE)
_ATTENTION_CALLS = {"scaled_dot_product_attention", "ALL_ATTENTION_FUNCTIONS"}
_LAYER_DROPPING = re.compile("layer_?drop(?!out)|drop_?layer|drop_?path|stochastic", re.IGNORECASE)
# Names that show a use of the flag for something other than dropout.
_OTHER_USE = re.compile(
    rf"^rand|bernoulli|uniform|^normal_?$|noise|jitter|{_LAYER_DROPPING.pattern}|batch_?norm|running_",
    re.IGNORECASE,
)
_RATE_NAMES = ("p", "drop_prob", "dropout_prob", "dropout_p", "dropout_rate", "dropout", "rate")


class Traits(NamedTuple):
    needs_flag: bool
    gates: list[set[str]]  # for each branch on the flag that decides on a dropout, the names under it
    methods: list[str]  # those other than `forward` that may call a dropout
    attributes: frozenset[str]  # all that its calls may use, if any reads the flag
    speaks_of_dropout: bool  # where it reads the flag, or in its own name


def _is_about_dropout(name: str) -> bool:
    return bool(_DROPOUT.search(name)) and not _OTHER_USE.search(name)


def _names(instructions: Sequence[dis.Instruction]) -> set[str]:
    return {each.argval for each in instructions if each.opcode in dis.hasname}


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))


def _reads(instructions: Sequence[dis.Instruction]) -> Iterator[int]:
    return (
        at for at, each in enumerate(instructions) if each.opname == "LOAD_ATTR" and each.argval == "training"
    )


def _under_branch(instructions: Sequence[dis.Instruction], read: int) -> Sequence[dis.Instruction]:
    """Both arms of the branch on the flag that is read at `read`; empty if none follows."""
    jump = next(
        each for each in instructions[read + 1 :] if each.opname not in ("TO_BOOL", "COPY", "EXTENDED_ARG")
    )
    if "JUMP" not in jump.opname or "_IF_" not in jump.opname:
        return []
    end = max(jump.argval, jump.offset + 1)
    while True:
        arms = [each for each in instructions[read + 1 :] if each.offset < end]
        if arms[-1].opname.startswith("RETURN"):
            return instructions[read + 1 :]
        if arms[-1].opcode not in dis.hasjrel or arms[-1].argval <= end:
            return arms
        end = arms[-1].argval


def _skips_at_random(arms: Sequence[dis.Instruction]) -> bool:
    """Whether the branch's test goes on to draw a number, as layer dropping does."""
    test = takewhile(lambda each: "JUMP" not in each.opname, arms[2:])
    return any(name.startswith(("rand", "uniform")) for name in _names(list(test)))


def _gates(code: CodeType) -> list[set[str]]:
    instructions, gates = list(dis.get_instructions(code)), []
    for read in _reads(instructions):
        arms = _under_branch(instructions, read)
        # As in `p = 0.1 if self.training else 0.0`, whose use comes later.
        picks_rate = len(arms) < 8 and any(each.argrepr in ("0", "0.0") for each in arms)
        names = code.co_names if picks_rate else _names(arms)
        if any(map(_is_about_dropout, names)) and not _skips_at_random(arms):
            gates.append(_names(arms))
    return gates


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (number or 0 for number in instruction.positions or (0,) * 4)
    return (line, column), (end_line, end_column)


@functools.lru_cache(maxsize=1024)
def drops_by_flag(code: CodeType) -> bool:
    """Whether the code passes the flag to a dropout, or branches on it to one."""
    instructions = list(dis.get_instructions(code))
    calls = [_span(each) for each in instructions if each.opname.startswith("CALL")]
    for read in _reads(instructions):
        first, last = _span(instructions[read])
        starts = {start for start, end in calls if start < first and last <= end}
        if any(map(_is_about_dropout, _names([each for each in instructions if _span(each)[0] in starts]))):
            return True
    return bool(_gates(code))


def _calls_keepbit(method: FunctionType) -> bool:
    values = (method.__globals__.get(name) for name in method.__code__.co_names)
    homes = (
        value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
        for value in values
        if isinstance(value, (ModuleType, FunctionType))
    )
    return any(home.partition(".")[0] == "keepbit" for home in homes)


@functools.lru_cache(maxsize=1024)
def of_class(kind: type) -> Traits:
    """Attention needs the flag, since it passes `dropout_p=0.0` in eval, and so do calls to keepbit.

    Any other module keeps its flag off, which may also switch on layer dropping, noise or an extra output.
    """
    methods = [(name, method) for name, method in own_methods(kind) if name != "__init__"]
    readers = [method for _, method in methods if "training" in _names_in(method.__code__)]
    near_flag = {name for method in readers for name in _names_in(method.__code__)}
    needs_flag = not any(map(_OTHER_USE.search, near_flag)) and bool(
        near_flag & _ATTENTION_CALLS
        or (methods and _ATTENTION_CLASS.search(kind.__name__))
        or any(map(_calls_keepbit, readers))
    )
    others = [
        name
        for name, method in methods
        if not hasattr(nn.Module, name)
        and inspect.isfunction(inspect.getattr_static(kind, name))
        and (any(map(_is_about_dropout, _names_in(method.__code__))) or (needs_flag and method in readers))
    ]
    if _LAYER_DROPPING.search(kind.__name__) or not readers:
        return Traits(needs_flag, [], others, frozenset(), False)
    helpers = [method.__globals__.get(name) for method in readers for name in near_flag]
    near_flag.update(*(_names_in(helper.__code__) for helper in helpers if inspect.isfunction(helper)))
    return Traits(
        needs_flag,
        [gate for method in readers for gate in _gates(method.__code__)],
        others,
        frozenset(name for _, method in methods for name in _names_in(method.__code__)),
        "drop" in kind.__name__.lower() or any(map(_is_about_dropout, near_flag)),
    )


def has_rate_attribute_of_zero(module: nn.Module) -> bool:
    names = (name for name in vars(module) if name == "p" or _is_about_dropout(name))
    return any(has_zero_rate(getattr(module, name)) for name in names)


def is_dropout(module: nn.Module) -> bool:
    """Whether dropout is all that the module does, by PyTorch's base class or by its own name."""
    name = type(module).__name__
    return descends_from(type(module), "_DropoutNd") or (
        "dropout" in name.lower()
        and not _LAYER_DROPPING.search(name)
        and next(module.parameters(), None) is None
    )


def has_zero_rate(value: Any) -> bool:
    """Whether `value` is a rate of 0, or a module that shows one."""
    if isinstance(value, nn.Module):
        if descends_from(type(value), "RNNBase") and value.num_layers == 1:
            return True
        rates = (getattr(value, name, None) for name in _RATE_NAMES)
        value = (
            0
            if isinstance(value, nn.Identity)
            else next((p for p in rates if isinstance(p, int | float)), None)
        )
    return type(value) in (int, float) and value == 0
