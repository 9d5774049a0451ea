"""The way to `_dtensor`, which is slow to import, and so waits for the first `DTensor`."""

from typing import Any


def on_dtensors() -> Any:
    from keepbit.torch._dtensor import operators

    return operators
