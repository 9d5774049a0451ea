"""A measured figure, its target, and how both are written."""

import operator
from dataclasses import dataclass

RELATIONS = {"≤": operator.le, "≥": operator.ge, "<": operator.lt}


@dataclass(frozen=True)
class Target:
    relation: str
    bound: float


def at_most(bound: float) -> Target:
    return Target("≤", bound)


def at_least(bound: float) -> Target:
    return Target("≥", bound)


def under(bound: float) -> Target:
    return Target("<", bound)


@dataclass(frozen=True)
class Figure:
    """Reads "1.10x (≤ 1.25)" if it meets its target, and "**1.40x (≤ 1.25) MISS**" if not."""

    value: float
    unit: str = ""
    target: Target | None = None

    @property
    def missed(self) -> bool:
        return self.target is not None and not RELATIONS[self.target.relation](self.value, self.target.bound)

    def __str__(self) -> str:
        whole = isinstance(self.value, int) or abs(self.value) >= 100
        decimals = 0 if whole else 1 if abs(self.value) >= 10 else 2
        text = f"{self.value:,.{decimals}f}{self.unit}"
        if self.target is not None:
            text += f" ({self.target.relation} {self.target.bound:g})"
        return f"**{text} MISS**" if self.missed else text


def times(ratio: float, target: Target | None = None) -> Figure:
    return Figure(ratio, "x", target)


def megabytes(nbytes: float, target: Target | None = None) -> Figure:
    """The target is in megabytes too."""
    return Figure(nbytes / 1e6, " MB", target)


def duration(seconds: float) -> Figure:
    if seconds < 1e-3:
        return Figure(seconds * 1e6, " µs")
    return Figure(seconds * 1e3, " ms") if seconds < 1 else Figure(seconds, " s")
