"""The GPU benchmark's own code, on tiny tensors. Its times mean nothing here."""

import os

import pytest
from torch.nn.attention import SDPBackend

from benchmarks import gpu
from benchmarks.harness import Figure, Race, Report, at_least
from tests.gpu import check
from tests.gpu.device import DEVICE


def call_once(contenders, **options):
    for contender in contenders.values():
        contender()
    return Race({name: [1.0] for name in contenders})


@pytest.mark.compiles
@pytest.mark.interpreted
def test_every_table_fills_and_its_contenders_agree(monkeypatch):
    small = {"DEVICE": DEVICE, "TENSOR_BYTES": 2048, "WIDTH": 64, "ROW_LENGTHS": (32,), "QUEUED_CALLS": 1}
    for name, value in {**small, "race": call_once, "compiled": lambda function: function}.items():
        monkeypatch.setattr(gpu, name, value)
    report = Report()
    for table in (gpu.dropout, gpu.dropout_add, gpu.softmax):
        table(report)
    assert [len(table.rows) for table in report.tables] == [4, 2, 2]


@pytest.mark.compiles
@pytest.mark.interpreted
def test_the_attention_table_passes_over_a_back_end_that_refuses(monkeypatch):
    small = {"DEVICE": DEVICE, "TOKENS": (8,), "BATCH_TOKENS": 8, "HEADS": 1, "QUEUED_CALLS": 1}
    back_ends = {"refuses": SDPBackend.OVERRIDEABLE, gpu.FLASH: SDPBackend.MATH}
    for name, value in {**small, "race": call_once, "BACK_ENDS": back_ends}.items():
        monkeypatch.setattr(gpu, name, value)
    report = Report(["causal"])
    gpu.attention(report)
    ((label, _, best, *figures),) = report.tables[0].rows
    assert (label, best, [figure.value for figure in figures]) == ("8, causal", gpu.FLASH, [1, 0, 0])


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [([2, 3], "missed: 0 of 2."), ([2, 0.5, 0.7], "missed: 2 of 3."), ([], "No table was finished.")],
)
def test_the_verdict_counts_missed_targets(speeds, expected):
    table = " | ".join(str(figure) for x in speeds for figure in (Figure(x), Figure(x, "x", at_least(1))))
    assert check.missed_targets(table).endswith(expected)


def test_dropout_is_tested_first():
    names = ["cases.py::test_attention[dropout]", "softmax.py::test_a", "cases.py::test_dropout[a]"]
    assert sorted(names, key=lambda name: check.urgency(f"tests/gpu/test_{name}")) == names[::-1]


def test_a_line_is_printed_as_it_comes_and_a_part_that_overruns_is_stopped(monkeypatch):
    # Printing its line is what ends the process.
    script = "import os, time; print('other'); print('pid', os.getpid()); time.sleep(600)"
    monkeypatch.setattr(check, "print", lambda line, **_: os.kill(int(line.split()[-1]), 9), raising=False)
    assert check.follow(["-c", script], lambda line: "pid" in line) == (-9, "other\n")
    monkeypatch.setattr(check, "INTERRUPT", 0.1)
    monkeypatch.setattr(check, "KILL", 0.5)
    code, text = check.follow(["-c", script], lambda line: False)
    assert code != 0 and "stopped after" in text
