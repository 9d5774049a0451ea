"""What `coverage` returns."""

from typing import Literal, NamedTuple


class Site(NamedTuple):
    """One dropout in a forward pass.

    Args:
        module: The calling module's name in `model.named_modules()`; empty for the model itself.
        op: The function that dropped.
        p: The chance to drop; NaN for a mask made by hand that does not show it.
        served_by: "keepbit" or "torch".
        reason: Why PyTorch serves it, why a LoRA layer is not fused, or that attention holds its scores.
            Otherwise it is empty.
    """

    module: str
    op: str
    p: float
    served_by: Literal["keepbit", "torch"]
    reason: str


class Sites(list[Site]):
    """A list that prints as a table."""

    saved_bytes = 0
    """The memory that the forward pass allocated and kept for backward."""

    def __repr__(self) -> str:
        rows = [("module", "op", "p", "served by", "reason")]
        rows += [(site.module or "(model)", site.op, f"{site.p:g}", *site[3:]) for site in self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        served = sum(site.served_by == "keepbit" for site in self)
        total = f"keepbit serves {served} of {len(self)} sites; backward keeps {self.saved_bytes:,} bytes"
        return "\n".join([*lines, total])
