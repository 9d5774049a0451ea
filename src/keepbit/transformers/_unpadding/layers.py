"""One call of a layer without its padding: as one packed row, or as groups of rows of like length."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from keepbit.transformers._kinds import Args, Kwargs
from keepbit.transformers._mask import CompactMask
from keepbit.transformers._tokens import Group, Tokens

Route = Literal["packed", "trimmed", "trimmed on the right"]
# Each is "rows", "tokens" or a fixed size. "rows" may be 1 too, or hold several heads for each row.
Axes = tuple[str | int, ...]

_PLAIN = (type(None), bool, int, float, str)


class KeepsRows(Exception):
    """A layer gave other rows than it took: it has broadcast them against a tensor that is no argument."""


class Plan(NamedTuple):
    """For calls that have tensors in just these places. The first is the hidden state."""

    route: Route
    axes: dict[str, Axes]
    results: tuple[str | None, ...]  # each is "tokens", the place of an argument that comes back, or unused


def _visit(value: Any, place: str, function: Callable[[str, Any], Any]) -> Any:
    if type(value) is tuple:
        return tuple(_visit(each, f"{place}.{at}", function) for at, each in enumerate(value))
    is_constant = isinstance(value, _PLAIN) or (isinstance(value, Tensor) and value.ndim == 0)
    return value if is_constant else function(place, value)


def replace_operands(args: Args, kwargs: Kwargs, function: Callable[[str, Any], Any]) -> tuple[Args, Kwargs]:
    """An operand is any argument but a constant. Its place is its position or name, and then its index."""
    return (
        tuple(_visit(value, str(at), function) for at, value in enumerate(args)),
        {name: _visit(value, name, function) for name, value in kwargs.items()},
    )


def operands_of(args: Args, kwargs: Kwargs) -> dict[str, Any]:
    operands: dict[str, Any] = {}
    replace_operands(args, kwargs, operands.setdefault)
    return operands


def results_of(output: Any) -> tuple[Any, ...]:
    return tuple(output) if type(output) in (tuple, list) else (output,)


def fits(plan: Plan, operands: dict[str, Any], rows: int, length: int) -> bool:
    if len(operands) != len(plan.axes):
        return False
    for at, (place, axes) in enumerate(plan.axes.items()):
        value = operands.get(place)
        if not isinstance(value, (Tensor, CompactMask)) or value.ndim != len(axes):
            return False
        is_pairwise = axes.count("tokens") > 1 and isinstance(value, Tensor)
        if (at == 0 and value.shape[0] != rows) or (plan.route == "packed" and is_pairwise):
            return False
        for axis, size in zip(axes, value.shape, strict=True):
            if axis == "rows" and size != 1 and size % rows != 0:
                return False
            if axis != "rows" and size != (length if axis == "tokens" else axis):
                return False
    return True


class Batch:
    """Serves the layers of one call of a model. What they share, such as the mask, is cut once."""

    def __init__(self, tokens: Tokens, call_cost: int) -> None:
        self.tokens, self._call_cost = tokens, call_cost
        self._groups: dict[Route, list[Group]] = {}
        self._cut: list[tuple[Any, Route, list[Any]]] = []

    def run(self, plan: Plan, forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        operands = operands_of(args, kwargs)
        if plan.route != "packed" and plan.route not in self._groups:
            self._groups[plan.route] = self.tokens.groups(plan.route == "trimmed", self._call_cost)
        pieces = {
            place: (self._shared_pieces if at else self._pieces)(operands[place], axes, plan.route)
            for at, (place, axes) in enumerate(plan.axes.items())
        }
        outputs = []
        for piece in zip(*pieces.values(), strict=True):
            own = dict(zip(pieces, piece, strict=True))
            own_args, own_kwargs = replace_operands(args, kwargs, own.get)
            outputs.append(forward(*own_args, **own_kwargs))
            if results_of(outputs[-1])[0].shape[0] != piece[0].shape[0]:
                raise KeepsRows
        results = [
            self._joined(list(parts), plan.route) if source == "tokens" else source and operands[source]
            for source, *parts in zip(plan.results, *map(results_of, outputs), strict=True)
        ]
        return results[0] if isinstance(outputs[0], Tensor) else tuple(results)

    def _joined(self, parts: list[Tensor], route: Route) -> Tensor:
        if route == "packed":
            return self.tokens.pad(parts[0][0])
        return self.tokens.join(self._groups[route], parts)

    def _shared_pieces(self, value: Any, axes: Axes, route: Route) -> list[Any]:
        for known, known_route, pieces in self._cut:
            if known is value and known_route == route:
                return pieces
        self._cut.append((value, route, self._pieces(value, axes, route)))
        return self._cut[-1][2]

    def _pieces(self, value: Any, axes: Axes, route: Route) -> list[Any]:
        if route != "packed":
            value = value.dense() if isinstance(value, CompactMask) else value
            return [self._trimmed(value, axes, group) for group in self._groups[route]]
        if isinstance(value, CompactMask):
            return [self.tokens.pack_mask(value)]
        if "tokens" not in axes and "rows" not in axes:
            return [value]
        if "rows" not in axes:
            at = axes.index("tokens")
            return [self.tokens.pack(value.movedim(at, 0)[None]).movedim(0, at)]
        both = axes.index("rows"), axes.index("tokens")
        return [self.tokens.pack(value.movedim(both, (0, 1)))[None].movedim((0, 1), both)]

    def _trimmed(self, value: Tensor, axes: Axes, group: Group) -> Tensor:
        if "rows" in axes and value.shape[at := axes.index("rows")] > 1:
            rows = torch.tensor(group.rows, device=value.device)
            by_row = value.unflatten(at, (self.tokens.shown.shape[0], -1))
            value = by_row.index_select(at, rows).flatten(at, at + 1)
        columns = tuple(slice(group.start, group.end) if axis == "tokens" else slice(None) for axis in axes)
        return value[columns].contiguous()
