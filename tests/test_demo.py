import runpy
import sys
from pathlib import Path

import pytest
import torch

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"


@pytest.fixture(scope="module")
def demo():
    return runpy.run_path(str(DEMO))


def test_a_short_run_trains_all_three_models_and_reports_them(demo, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo.py", "--steps", "8"])
    demo["main"]()
    lines = capsys.readouterr().out.splitlines()

    def row(name):
        (line,) = (line for line in lines if line.startswith(name))
        loss, _, _, megabytes, _ = line.removeprefix(name).split()
        return float(loss), float(megabytes)

    losses, saved = zip(*map(row, demo["OPERATORS"]), strict=True)
    assert max(losses) < 4.5  # An even guess scores 4.85.
    assert losses[1] == pytest.approx(losses[2], abs=2e-3)
    assert saved[0] > saved[1] > saved[2]


def test_the_three_forms_are_one_model_in_eval(demo):
    _, held_out = demo["load_text"]()
    learners = [demo["Learner"](operators, steps=1) for operators in demo["OPERATORS"].values()]
    pytorch, *ours = (learner.held_out_loss(held_out[:8]) for learner in learners)
    assert ours == pytest.approx([pytorch, pytorch], rel=1e-6)


def test_the_baseline_counts_letter_pairs_and_ignores_padding(demo):
    text = torch.tensor([[1, 2, 0, 0], [1, 3, 0, 0]]).repeat(5000, 1)
    assert demo["letter_pair_loss"](text, text) == pytest.approx(0.693, abs=1e-3)
