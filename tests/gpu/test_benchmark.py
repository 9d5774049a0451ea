"""The GPU benchmark's own code, on tiny tensors. Its times mean nothing here."""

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


def test_every_table_fills_and_its_contenders_agree(monkeypatch):
    small = {"DEVICE": DEVICE, "TENSOR_BYTES": 2048, "WIDTH": 64, "ROW_LENGTHS": (32,), "QUEUED_CALLS": 1}
    for name, value in {**small, "race": call_once, "compiled": lambda function: function}.items():
        monkeypatch.setattr(gpu, name, value)
    report = Report()
    for table in (gpu.dropout, gpu.dropout_add, gpu.softmax):
        table(report)
    assert [len(table.rows) for table in report.tables] == [4, 2, 2]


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
    ("passed", "unrun", "speeds", "expected"),
    [
        (True, 0, [2, 3], "Passed. Speed targets missed: 0 of 2."),
        (True, 5, [2, 0.5, 0.7], "Passed, but time ran out for 5 tests. Speed targets missed: 2 of 3."),
        (False, 0, [2], "FAILED. Speed targets missed: 0 of 1."),
        (True, 0, [], "Passed. No speed was measured."),
    ],
)
def test_the_verdict_counts_missed_targets(passed, unrun, speeds, expected):
    table = " | ".join(str(figure) for x in speeds for figure in (Figure(x), Figure(x, "x", at_least(1))))
    assert check.verdict(passed, unrun, table) == expected
