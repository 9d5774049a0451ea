"""Between a call's options and operands, and the flat arguments of its schema in `torch.ops.keepbit`.

Saved programs name a schema's arguments, so each is written out. A new one goes at the end, with a default.
"""

import typing
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from keepbit.torch._tensors import DTYPE_NAMES, DTYPES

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

    def __init__(self, text: str, options_type: type, **implied: Any) -> None:
        self.text, self.options_type, self.implied = text, options_type, implied
        parsed = torch._C.parse_schema(text)
        self.name, self.result_count = parsed.name, len(parsed.returns)
        names = ["x" if argument.name == "input" else argument.name for argument in parsed.arguments]
        self.tensors = [
            name for name, each in zip(names, parsed.arguments, strict=True) if "Tensor" in str(each.type)
        ]
        paths = sorted(_paths(options_type), key=lambda path: -len(path[-1]))
        # Each other argument's option, or None for the seed's number.
        self.options = [
            next((path for path in paths if f"_{name}".endswith(f"_{path[-1]}")), None)
            for name in names[len(self.tensors) :]
        ]
        self.op: Any = None

    def flatten(self, options: Any, operands: dict[str, Any]) -> list[Any]:
        seed = operands.get("seed")
        number = 0 if seed is None or isinstance(seed, Tensor) else seed
        tensors = [operands.get(name) for name in self.tensors]
        values = [number if path is None else _read(options, path) for path in self.options]
        return [
            *(tensor if isinstance(tensor, Tensor) else None for tensor in tensors),
            *(DTYPES[value] if isinstance(value, str) else value for value in values),
        ]

    def unflatten(self, arguments: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        operands = {
            name: each for name, each in zip(self.tensors, arguments, strict=False) if each is not None
        }
        values: dict[Path, Any] = {(name,): value for name, value in self.implied.items()}
        # The dispatcher leaves out the last arguments if they are at their defaults.
        for path, value in zip(self.options, arguments[len(self.tensors) :], strict=False):
            if path is None:
                operands.setdefault("seed", value)
            elif isinstance(value, torch.dtype):
                values[path] = DTYPE_NAMES[value]
            else:
                values[path] = tuple(value) if isinstance(value, list) else value
        return _build(self.options_type, values), operands
