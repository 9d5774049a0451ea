"""The error for a front end whose framework is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str, *frameworks: str) -> Iterator[None]:
    """Goes round the imports of `keepbit.<extra>`."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in frameworks:
            raise
        raise ModuleNotFoundError(
            f"keepbit.{extra} needs {missing}, which is missing; run `pip install 'keepbit[{extra}]'`",
            name=missing,
        ) from error
