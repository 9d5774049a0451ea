"""What earlier releases exported and drew in PyTorch still holds. Never make the stored files anew."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import keepbit.torch._arguments.budget  # noqa: F401  It defines `seed_like`, which only compiled graphs use.
from tests.promises.drawn_masks import CALLS, fingerprint
from tests.promises.signatures import STORED_SCHEMAS, schemas

FOLDER = Path(__file__).parent
SCHEMAS = json.loads(STORED_SCHEMAS.read_text())


def extends(old, new):
    """Whether `new` differs from `old` only by arguments at its end that have defaults."""
    (old_arguments, old_results), (new_arguments, new_results) = old.split(") -> "), new.split(") -> ")
    return new_results == old_results and bool(
        re.fullmatch(re.escape(old_arguments) + r"(, [^,]+=[^,]+)*", new_arguments)
    )


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_may_only_gain_defaults_at_its_end(name):
    assert extends(SCHEMAS[name], schemas()[name])


def test_every_schema_is_pinned():
    assert schemas().keys() == SCHEMAS.keys()


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("(Tensor x, float p, bool log=False) -> Tensor", True),
        ("(Tensor x, float p, bool log) -> Tensor", False),
        ("(Tensor x, float rate) -> Tensor", False),
        ("(Tensor x, int p) -> Tensor", False),
        ("(Tensor x, float p) -> (Tensor, Tensor)", False),
    ],
)
def test_what_counts_as_a_break_of_a_schema(new, fits):
    assert extends("(Tensor x, float p) -> Tensor", new) == fits


# Between them they hold every operator. New operators get a program of their own.
PROGRAMS = ["every_operator", "options_graphs_and_choices", "attention_tangent"]


def test_every_operator_is_in_a_saved_program():
    graphs = [torch.export.load(FOLDER / f"{name}.pt2").graph for name in PROGRAMS]
    assert {f"keepbit.{name}.default" for name in SCHEMAS} <= {
        str(node.target) for graph in graphs for node in graph.nodes
    }


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_saved_program_gives_its_stored_results(name):
    program = torch.export.load(FOLDER / f"{name}.pt2")
    torch.manual_seed(1)
    results = program.module()(*program.example_inputs[0])
    with np.load(FOLDER / f"{name}_results.npz") as stored:
        torch.testing.assert_close(list(results), [torch.from_numpy(array) for array in stored.values()])


@pytest.mark.parametrize(("name", "stored"), json.loads((FOLDER / "drawn_masks.json").read_text()).items())
def test_the_masks_drawn_after_manual_seed(name, stored):
    assert fingerprint(CALLS[name]) == stored
