"""The GPU benchmark's own code, on tiny tensors. Its times mean nothing here."""

from benchmarks import gpu
from benchmarks.harness import Race, Report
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
