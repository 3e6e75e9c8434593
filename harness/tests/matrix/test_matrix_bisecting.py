"""`ampsuite bisect` from end to end, on the matrix's tiny wheels."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.version import Version

from ampsuite.common.releases import RELEASES
from ampsuite.matrix.bisect.subjects import CaseSubject
from ampsuite.matrix.cells import Cell
from ampsuite.results.records.schema import Environment, Raised, Record, Result, Sweep, SweepFinding
from ampsuite.results.records.write import write_record

PREAMBLE = """\
import os, sys, time, torch
release = tuple(map(int, torch.__version__.split(".")))
def step(): raise RuntimeError(f"lost {time.time()} at {torch.__file__}")
"""


@pytest.fixture
def bisect(command):
    def run(code, words, encoding="utf-8"):
        Path("mine.py").write_text(PREAMBLE + code, encoding=encoding, newline="\r\n")
        return command("bisect", "--script", "mine.py", *words.split())

    return run


def answer(ran):
    data = json.loads(ran.output)
    return data["before"], data["after"], data["skipped"]


def test_numbers_and_paths_in_a_failure_do_not_count(bisect, machine):
    ran = bisect("if release < (2, 14): step()", "--from 2.9.1 --to latest --json")
    assert (ran.status, answer(ran)) == (1, ("2.13.0", "2.14.1", []))
    later = [row for row in RELEASES if Version(row.torch) > Version("2.9.1")]
    assert len(json.loads(ran.output)["tried"]) <= 2 + math.ceil(math.log2(len(later)))
    assert not list(machine.home.glob("envs/*"))


def test_an_unrelated_failure_is_a_third_behaviour(bisect):
    code = "if release >= (2, 4): step()\nif release == (2, 3, 1): torch.amp"
    ran = bisect(code, "--from 2.2.2 --to 2.4.1")
    assert "changed between torch 2.2.2 and 2.3.1" in ran.output
    assert "changed between torch 2.3.1 and 2.4.1" in ran.output
    assert "2.4.1: RuntimeError in step: lost" in ran.output
    assert "A third behaviour, unlike either end's, shows on 2.3.1." in ran.output
    assert str(Path.cwd()) not in ran.output


def test_skips_widen_the_answer(bisect):
    code = "if release[1] in (4, 7): sys.exit(125)\nassert release < (2, 7)"
    ran = bisect(code, "--from 2.4.1 --to 2.9.1 --json")
    assert answer(ran) == ("2.5.1", "2.9.1", ["2.6.0", "2.7.1", "2.8.0"])
    reasons = {each["release"]: each["skipped"] for each in json.loads(ran.output)["tried"]}
    assert "could not be installed" in reasons["2.6.0"]
    assert "does not import: ImportError: libcudnn" in reasons["2.8.0"]


def test_equal_ends_are_told_at_once_and_all_looks_between(bisect):
    code, ends = "sys.exit(3 * (release[1] == 1))", "--from 2.0.1 --to 2.2.2"
    ran = bisect(code, ends, "utf-16")
    assert (ran.status, ran.errors.count("[try")) == (0, 2)
    assert "appeared and been fixed" in ran.output
    assert "2.1.2: exited with status 3" in bisect(code, f"{ends} --all", "utf-8-sig").output


def test_patch_narrows_further(bisect):
    ran = bisect("assert release < (2, 5)", "--from 2.4.1 --to 2.5.1 --patch --json")
    assert answer(ran) == ("2.4.1", "2.5.0", [])


def test_a_hang_is_a_behaviour(bisect):
    ran = bisect("time.sleep(600 * (release[1] == 5))", "--from 2.4.1 --to 2.5.1 --timeout 2")
    assert "2.5.1: ran past its time limit" in ran.output


def test_the_script_runs_as_python_would_run_it(bisect):
    Path("beside.py").touch()
    code = "import beside, __main__; assert __main__.step and sys.argv[1:] == ['x']"
    assert "    passes" in bisect(code, "--from 2.4.1 --to 2.5.1 --args x").output


def test_one_testable_release_is_no_answer(bisect):
    ran = bisect("", "--from 2.5.1 --to 2.6.0")
    assert (ran.status, "fewer than two releases" in ran.errors) == (2, True)


def test_a_case_is_compared_on_what_both_ends_run_and_resumes(command, machine):
    def results(verdict, message, other="absent"):
        return {"fused-adam[a]": [verdict, message, "no move"], "fused-adam[b]": [other, ""]}

    plan = {
        "2.2.2": results("reproduced", "stuck at 1", "unsupported"),
        "2.3.1": results("regressed", "told in other words"),
        "2.4.1": results("absent", "trains: loss 1 to 0.1"),
        "2.5.1": results("absent", "trains: loss 1 to 0.2"),
    }
    words = ("bisect", "fused-adam", "--from", "2.2.2", "--to", "2.5.1", "--json")
    machine.plan(plan | {"2.4.1": "interrupt"})
    assert command(*words).status == 130
    machine.plan(plan)
    ran = command(*words)
    assert answer(ran) == ("2.3.1", "2.4.1", [])
    assert json.loads(ran.output)["third_behaviour"] == []
    assert json.loads(ran.output)["not_compared"] == ["fused-adam[b]"]
    tried = [run["torch"] for run in machine.runs()]
    assert tried == ["2.2.2", "2.5.1", "2.4.1", "2.4.1", "2.3.1"]


def test_a_cases_exception_is_compared_in_its_parts(monkeypatch):
    def signature(raised, message="", verdict="reproduced"):
        result = Result("a[b]", "a", verdict, True, "cpu", message, raised=raised)
        monkeypatch.setattr(Cell, "run", lambda *_: [Record(Environment("2.4.1", "cpu"), [result])])
        return CaseSubject("a", None, 1).observe(None).signatures["a[b]"]

    error = Raised("RuntimeError", "size 3", "step")
    assert signature(error, "one wording") == signature(replace(error, text="size 4"), "another")
    others = [replace(error, function="update"), replace(error, type="ValueError"), None]
    assert len({*map(signature, [error, *others]), signature(error, verdict="fix-broken")}) == 5


def test_existing_environments_are_points_in_order_of_release(bisect, own_environment, machine):
    for name, release in [("new", "2.10.0"), ("b", "2.4.1"), ("a", "2.4.1")]:
        own_environment(name, f"torch=={release}")
    words = "--python new --python b --python a/bin/python --json"
    ran = bisect("assert sys.prefix.endswith('/b')", words)
    assert answer(ran) == ("2.4.1 (b)", "2.4.1 (a)", [])
    assert json.loads(ran.output)["tried"][-1]["release"] == "2.10.0"
    assert not (machine.home / "envs").exists()


def test_a_finding_is_one_behaviour_however_it_fails(command):
    script = PREAMBLE + "if release[1] == 3: step()\nsys.exit(release[1] == 4)"
    finding = SweepFinding("eager-raises-x", "torch.x", "eager", "raises", "", False, script=script)
    sweep = Sweep(["eager"], [finding])
    write_record(Record(Environment("2.4.1", "cpu"), [], sweep=sweep), Path("reports"))
    ran = command("bisect", finding.id, "--from", "2.3.1", "--to", "2.5.1", "--json")
    assert answer(ran) == ("2.4.1", "2.5.1", [])
    assert json.loads(ran.output)["third_behaviour"] == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "either a case"),
        ("fused-adam --script bad.py", "either a case"),
        ("fused-adm", "did you mean"),
        ("eager-raises-nothing", "no case or finding"),
        ("fused-adam --python a --python b", "goes without --from"),
        ("--script none.py", "no such file"),
        ("--script bad.py", "not a Python script"),
        ("fused-adam --timeout nan", "above 0"),
        ("fused-adam --to 2.4", "both ends are torch 2.4.1"),
    ],
)
def test_bad_input_is_refused_before_any_install(command, words, cause):
    Path("bad.py").write_text("def (")
    ran = command("bisect", "--from", "2.4.1", "--to", "2.5.1", *words.split())
    assert (ran.status, len(ran.errors.splitlines())) == (2, 1)
    assert cause in ran.errors
