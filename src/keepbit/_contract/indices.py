"""Checks that read an index's values, and so are for where the host can see those."""

from typing import Any


def check_in_range(name: str, lowest: int, highest: int, count: int | None) -> None:
    if lowest < 0 or (count is not None and highest >= count):
        wanted = "0 or more" if count is None else f"0 or more, and below {count}"
        raise ValueError(f"{name} holds {lowest if lowest < 0 else highest}; each must be {wanted}")


def check_offsets(offsets: Any, elements: int) -> None:
    if (first := int(offsets[0])) != 0 or int(offsets[-1]) != elements:
        raise ValueError(f"offsets runs from {first} to {int(offsets[-1])}; it must run from 0 to {elements}")
    if (offsets[1:] < offsets[:-1]).any():
        raise ValueError("offsets falls somewhere; each must be at least the one before")


def check_below(name: str, highest: int, count: int) -> None:
    if highest >= count:
        raise ValueError(f"{name} holds {highest}; each must be below {count}, or negative to give 0")


def check_packing(name: str, offsets: list[int], tokens: int) -> None:
    """Of sequences that lie end to end."""
    if offsets[0] != 0 or offsets[-1] > tokens or offsets != sorted(offsets):
        raise ValueError(
            f"{name} is {offsets}; it must start at 0, never fall, and end within the {tokens} tokens"
        )
