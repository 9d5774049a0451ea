"""Between a call's options and operands, and the flat arguments of its schema in `torch.ops.keepbit`.

Saved programs name a schema's arguments, so each is written out. A new one goes at the end, with a default.
"""

import typing
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from keepbit.torch._arguments.tensors import DTYPE_NAMES, DTYPES
from keepbit.torch._private.dispatch import parse_schema

BOX = "SymInt[] box_shape, SymInt[] box_whole, SymInt[] box_start"
DRAW = f"{BOX}, float p, SymInt seed_number, bool seed_is_given"

Path = tuple[str, ...]


def _paths(options_type: Any) -> Iterator[Path]:
    for name, kind in typing.get_type_hints(options_type).items():
        yield from ((name, *path) for path in _paths(kind)) if hasattr(kind, "_fields") else [(name,)]


def _read(options: Any, path: Path) -> Any:
    for name in path:
        options = getattr(options, name)
    return options


def _build(options_type: Any, values: dict[Path, Any], within: Path = ()) -> Any:
    fields = {}
    for name, kind in options_type.__annotations__.items():
        if hasattr(kind, "_fields"):
            fields[name] = _build(kind, values, (*within, name))
        elif (*within, name) in values:
            fields[name] = values[*within, name]
    return options_type(**fields)


class Schema:
    """A tensor argument is the operand of its name, and any other is the option whose name it ends in.

    The operand `seed` takes two arguments, since it may be a tensor or a number.
    """

    def __init__(self, text: str, options_type: type, **implied: bool) -> None:
        self.text, self.options_type, self.implied = text, options_type, implied
        parsed = parse_schema(text)
        self.name, self.result_count = parsed.name, len(parsed.returns)
        names = ["x" if argument.name == "input" else argument.name for argument in parsed.arguments]
        self.places = {  # of the tensors among the arguments
            name: at for at, name in enumerate(names) if "Tensor" in str(parsed.arguments[at].type)
        }
        paths = sorted(_paths(options_type), key=lambda path: -len(path[-1]))
        # Each argument's operand, or its option, or None for the seed's number.
        self.sources: list[str | Path | None] = [
            name
            if name in self.places
            else next((path for path in paths if f"_{name}".endswith(f"_{path[-1]}")), None)
            for name in names
        ]
        self.op: Any = None

    def flatten(self, options: Any, operands: dict[str, Any]) -> list[Any]:
        seed, arguments = operands.get("seed"), []
        for source in self.sources:
            if source is None:
                value = 0 if seed is None or isinstance(seed, Tensor) else seed
            elif isinstance(source, str):
                value = operands.get(source) if isinstance(operands.get(source), Tensor) else None
            else:
                value = _read(options, source)
            arguments.append(DTYPES[value] if isinstance(value, str) else value)
        return arguments

    def unflatten(self, arguments: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        operands: dict[str, Any] = {}
        values: dict[Path, Any] = {(name,): value for name, value in self.implied.items()}
        # The dispatcher leaves out the last arguments if they are at their defaults.
        for path, value in zip(self.sources, arguments, strict=False):
            if path is None:
                operands.setdefault("seed", value)
            elif isinstance(path, str):
                operands |= {} if value is None else {path: value}
            elif isinstance(value, torch.dtype):
                values[path] = DTYPE_NAMES[value]
            else:
                values[path] = tuple(value) if isinstance(value, list) else value
        return _build(self.options_type, values), operands
