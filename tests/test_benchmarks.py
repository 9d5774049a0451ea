"""The benchmark harness: a wrong count or a miss left unmarked would go straight into the docs."""

import importlib
import platform
import subprocess
import time

import pytest
import torch

from benchmarks.__main__ import SUITES, main
from benchmarks._published import EXCERPTS
from benchmarks.harness import (
    Race,
    Report,
    Table,
    at_least,
    at_most,
    check_agreement,
    held_bytes,
    race,
    saved_bytes,
    times,
    under,
)
from benchmarks.harness.excerpts import Excerpt, inverse, quotient
from benchmarks.harness.page import PAGE, with_section


def test_a_ratio_pairs_the_turns_of_one_round():
    result = Race({"a": [2, 30, 8], "b": [1, 10, 16]})
    assert result.ratio("a", "b") == 2  # The ratio of the medians is 0.8.


def test_contenders_take_turns_in_alternating_order(monkeypatch):
    turns = []
    monkeypatch.setattr("benchmarks.harness.timing.wait_until_idle", lambda: turns.append(set()))
    turns.append(set())
    result = race(
        {name: lambda name=name: turns[-1].add(name) or time.sleep(0.001) for name in "ab"}, rounds=2
    )
    assert turns[1:] == [{"a"}, {"b"}, {"b"}, {"a"}]
    assert [len(seconds) for seconds in result.rounds.values()] == [2, 2]


@pytest.mark.parametrize(("asked", "run"), [(9, 3), (1, 1)])
def test_a_race_that_is_out_of_time_ends_after_three_rounds(asked, run, monkeypatch):
    monkeypatch.setattr("benchmarks.harness.timing.wait_until_idle", lambda: None)
    monkeypatch.setattr("benchmarks.harness.timing.RACE_SECONDS", 0)
    assert len(race({"a": lambda: time.sleep(0.001)}, rounds=asked).rounds["a"]) == run


def test_saved_bytes_counts_each_storage_once_and_whole():
    x, weight = torch.ones(100, requires_grad=True), torch.ones(10, requires_grad=True)

    def forward():
        return x[:10] * x[10:20] + x[20:30] * weight

    assert saved_bytes(forward) == 440
    assert saved_bytes(forward, excluding=[weight]) == 400


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc")
def test_held_bytes_counts_what_a_hook_hides():
    x = torch.ones(250_000, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.double(), lambda wide: wide.float()):
        assert held_bytes(lambda: x.sin().sum()) == pytest.approx(2e6, rel=0.02)


def test_saved_bytes_counts_tensors_that_are_freed_meanwhile():
    x = torch.ones(100, requires_grad=True)
    assert saved_bytes(lambda: [x.exp().sum().item() for _ in range(3)]) == 1200


@pytest.mark.parametrize(
    ("value", "target", "text"),
    [
        (1.25, at_most(1.25), "1.25x (≤ 1.25)"),
        (1.26, at_most(1.25), "**1.26x (≤ 1.25) MISS**"),
        (19.9, at_least(20), "**19.9x (≥ 20) MISS**"),
        (4.0, under(4), "**4.00x (< 4) MISS**"),
        (float("nan"), at_least(1), "**nanx (≥ 1) MISS**"),
        (250.0, None, "250x"),
    ],
)
def test_a_miss_is_marked(value, target, text):
    assert str(times(value, target)) == text


def test_rows_are_picked_by_title_or_label_and_empty_tables_are_left_out():
    report = Report(["forward: 4m"])
    forward, backward = (report.table(title, ["size", "time"]) for title in ("Forward", "Backward"))
    assert [forward.wants("4M"), forward.wants("1M"), backward.wants("4M")] == [True, False, False]
    forward.add("4M", None)
    assert str(report) == "### Forward\n\n| size | time |\n| ---- | ---- |\n| 4M   | -    |"


def test_the_published_rows_and_the_others_are_all_the_rows():
    patterns = Excerpt("Forward", rows=["4M"]).patterns()
    published, others = (report.table("Forward", []) for report in (Report(patterns), Report((), patterns)))
    assert [published.wants("4M"), published.wants("1M")] == [True, False]
    assert [others.wants("4M"), others.wants("1M")] == [False, True]


def test_one_suite_that_fails_does_not_stop_the_others(monkeypatch):
    started = []

    def run(command, env):
        started.append(command[3])
        return subprocess.CompletedProcess(command, returncode=int(command[3] == "dropout"))

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr("sys.argv", ["benchmarks", "dropout", "softmax"])
    with pytest.raises(SystemExit, match=r"^Failed: dropout$"):
        main()
    assert started == ["dropout", "softmax"]


def test_rewriting_a_section_leaves_the_rest_of_the_page():
    page = "Method\n<!-- begin a -->\nold\n<!-- end a -->\n<!-- begin b -->\nother\n<!-- end b -->\n"
    assert with_section(page, "a", "new") == page.replace("old", "new")


def test_an_excerpt_shows_its_rows_and_columns_without_targets():
    report = Report()
    table = report.table("Steps", ["model", "ours", "theirs", "other"])
    table.add("small", times(1.0), times(1.0), "unwanted")
    table.add("large", times(2.0, at_most(1)), times(5.0), "unwanted")
    table.add("untimed", None, times(5.0), "unwanted")
    columns = {"a": "ours", "b": inverse("ours"), "c": quotient("theirs", "ours")}
    note, _, header, _, *rows = (
        Excerpt("Steps", "How.", columns, ["large", "untimed"]).text(report).splitlines()
    )
    assert (note, header) == ("How.", "| model   | a     | b     | c     |")
    assert rows == ["| large   | 2.00x | 0.50x | 2.50x |", "| untimed | -     | -     | -     |"]
    assert "2.00x (≤ 1) MISS" in str(report)


@pytest.mark.parametrize("suite", sorted(EXCERPTS.keys() - {"gpu"}))
def test_what_the_docs_show_is_in_the_suite(suite, monkeypatch):
    """Otherwise a renamed row would be found only after a long run. Each row gets a figure unmeasured."""

    def fill(table, label):
        table.rows.append((label, *[times(1.0)] * (len(table.columns) - 1)))
        return False

    monkeypatch.setattr(Table, "wants", fill)
    try:
        module = importlib.import_module(f"benchmarks.{suite}")
    except ModuleNotFoundError as error:
        pytest.skip(f"needs {error.name}")
    module.run(report := Report())
    assert all("1.00x" in excerpt.text(report) for excerpt in EXCERPTS[suite])
    assert f"<!-- begin {suite} -->" in PAGE.read_text("utf-8")


def test_agreement_is_relative_to_the_finite_values():
    expected = torch.tensor([1e-6, -torch.inf])
    check_agreement("close", expected * (1 + 1e-6), expected)
    with pytest.raises(AssertionError, match="zeros disagrees"):
        check_agreement("zeros", torch.tensor([0, -torch.inf]), expected)


def test_agreement_keeps_float64_precision():
    one = torch.ones(1, dtype=torch.float64)
    with pytest.raises(AssertionError, match="disagrees"):
        check_agreement("float64", one + 1e-12, one, tolerance=1e-15)


def test_only_suites_are_listed():
    assert {"dropout", "softmax", "attention", "shard", "startup"} <= set(SUITES)
    assert not {"harness", "_peers", "__main__"} & set(SUITES)
