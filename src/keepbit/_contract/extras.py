"""The error for a front end whose framework is missing."""

import contextlib
from collections.abc import Iterator


def install_advice(extra: str) -> str:
    """keepbit is on no index, where its name may be someone else's."""
    return f'run `pip install ".[{extra}]"` in a clone of keepbit'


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
            f"keepbit.{extra} needs {missing}, which is missing; {install_advice(extra)}",
            name=missing,
        ) from error
