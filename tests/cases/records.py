"""Results that other frameworks gave; tests/data/README.md describes them."""

import json
from pathlib import Path

import numpy as np


def recorded(*ops):
    """The records of these operators. Each is a dict of its settings and arrays, with a `name`."""
    records = []
    for path in sorted((Path(__file__).parents[1] / "data").glob("*.npz")):
        with np.load(path) as file:
            for i, settings in enumerate(json.loads(str(file["cases"]))):
                if settings["op"] in ops:
                    arrays = {key.split(".")[1]: file[key] for key in file if key.startswith(f"{i}.")}
                    records.append({**settings, **arrays, "name": f"{path.stem}-{i}"})
    return records


def check_recorded(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
