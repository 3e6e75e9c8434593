"""Which environments a matrix times against which, and what becomes of the answers."""

import json
from pathlib import Path

import pytest

from ampsuite.common.releases import RELEASES
from ampsuite.results.records.read import find_records, read_record

NEWEST = RELEASES[-1].torch
FP32, FP16 = "fused-adam fp32", "fused-adam fp16"


@pytest.fixture(autouse=True)
def times(machine, monkeypatch):
    seconds = {
        "2.2.2": {FP32: 2},
        "2.4.1": {FP32: 1, FP16: 3},
        "2.5.1": {FP32: 1, FP16: 1},
        "2.7.1": {FP32: 4},
        NEWEST: {FP32: 1, FP16: 1},
    }
    monkeypatch.setenv("STAND_IN_TIMES", json.dumps(seconds))


def comparisons():
    records = map(read_record, find_records(Path("reports/runs")))
    return {(r.comparison.base.torch, r.environment.torch): r for r in records if r.comparison}


def verdicts(record):
    return {ratio.workload: ratio.verdict for ratio in record.comparison.ratios}


def work(machine):
    return [(run["torch"], run.get("against")) for run in machine.runs()]


def test_each_release_is_timed_against_the_newest_with_two_on_disk(command, machine):
    ran = command("matrix", "--torch", "2.2.2,latest,2.4.1", "--gpu", "t4", "--discard")
    assert ran.status == 0, ran.errors  # a slowdown is for `compare` to judge
    assert {pair: verdicts(record) for pair, record in comparisons().items()} == {
        (NEWEST, "2.2.2"): {FP32: "slower"},
        (NEWEST, "2.4.1"): {FP32: "same", FP16: "slower"},
    }
    record = comparisons()[NEWEST, "2.4.1"]
    assert (record.comparison.base.channel, record.environment.channel) == ("latest", None)
    assert [run["on_disk"] for run in machine.runs() if "against" in run] == [2, 2]
    assert ran.errors.count("installing torch") == 3


def test_the_reference_is_the_newest_that_was_timed(command, machine):
    machine.plan({NEWEST: "crash"})
    ran = command("matrix", "--torch", f"2.4.1,2.5.1,2.6.0,{NEWEST}", "--no-report")
    assert (ran.status, list(comparisons())) == (2, [("2.5.1", "2.4.1")])


def test_what_the_reference_did_not_time_is_named(command):
    assert command("matrix", "--torch", "2.5.1,2.7.1", "--no-report").status == 0
    assert verdicts(comparisons()["2.7.1", "2.5.1"]) == {FP32: "faster", FP16: "inconclusive"}


@pytest.mark.parametrize("words", [["2.4.1"], ["2.4.1,2.5.1", "--no-throughput"]])
def test_nothing_is_paired_alone_or_without_throughput(command, words):
    assert command("matrix", "--no-report", "--torch", *words).status == 0
    assert not comparisons()


def test_a_named_reference_runs_no_cases_unless_it_is_a_target(command, machine):
    assert command("matrix", "--torch", "2.5.1", "--reference", "2.4.1", "--no-report").status == 0
    assert work(machine) == [("2.5.1", None), ("2.5.1", "2.4.1")]
    ran = command("matrix", "--torch", "2.5.1,2.4.1", "--reference", "2.4", "--discard")
    assert (ran.status, work(machine)[2:]) == (0, [("2.4.1", None), *work(machine)[:2]])


def test_a_reference_that_does_not_install_is_an_error(command):
    ran = command("matrix", "--torch", "2.4.1,2.5.1", "--reference", "2.6.0", "--no-report")
    assert (ran.status, ran.errors.count("installing torch 2.6.0")) == (2, 1)
    assert set(verdicts(comparisons()["2.6.0", "2.4.1"]).values()) == {"error"}


def test_a_crashed_timing_is_not_green(command, monkeypatch):
    monkeypatch.setenv("STAND_IN_PAIR_CRASHES", "2.4.1")
    ran = command("matrix", "--torch", "2.4.1,2.5.1", "--no-report", "--junitxml", "junit.xml")
    assert (ran.status, "signal 9" in ran.output) == (2, True)
    assert verdicts(comparisons()["2.5.1", "2.4.1"]) == {FP32: "error", FP16: "error"}
    assert "signal 9" in Path("junit.xml").read_text()


def test_an_interrupted_matrix_times_only_the_pairs_that_are_left(command, machine, monkeypatch):
    words = ("matrix", "--torch", "2.2.2,2.4.1,2.5.1", "--no-report", "--discard")
    monkeypatch.setenv("STAND_IN_PAIR_INTERRUPTS", "2.2.2")
    assert command(*words).status == 130
    before = len(machine.runs())
    monkeypatch.delenv("STAND_IN_PAIR_INTERRUPTS")
    assert command(*words).status == 0
    assert work(machine)[before:] == [("2.2.2", "2.5.1")]
    assert set(comparisons()) == {("2.5.1", "2.4.1"), ("2.5.1", "2.2.2")}
