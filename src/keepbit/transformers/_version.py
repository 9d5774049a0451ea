"""Importing this refuses an older transformers, whose models may tell attention things in other ways."""

import transformers

OLDEST = (5, 27)

if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST:
    _wanted = ".".join(map(str, OLDEST))
    raise ImportError(
        f"keepbit.transformers needs transformers {_wanted} or later, "
        f"and this is {transformers.__version__}; run `pip install 'transformers>={_wanted}'`",
        name="transformers",
    )
