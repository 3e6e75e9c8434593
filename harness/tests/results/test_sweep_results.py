import json
from dataclasses import replace
from pathlib import Path

import pytest

from ampsuite.results.baselines import known_findings
from ampsuite.results.baselines.known_findings import Baseline, KnownFinding
from ampsuite.results.gate.changes import changes
from ampsuite.results.gate.decision import exit_status
from ampsuite.results.records.schema import Sweep, SweepFinding

WORKS = {"a": "absent"}
UNSWEPT = {"torch": "1.12.1", "baselines": {}}  # no baseline has that release
SCRIPT = "import torch  # the script"


def finding(subject, known=False, **fields):
    script = "" if known else SCRIPT
    name = f"eager-raises-{subject}"
    return SweepFinding(
        name, subject, "eager", "raises", "it raises", known, script=script, **fields
    )


OLD, NEW = finding("old", known=True), finding("pinv")


@pytest.fixture
def run(record):
    def build(*findings, torch="2.4.1", **fields):
        usual = {"modes": ["eager"], "hardware": "cpu-a", "baselines": {"eager": "2.4.1"}}
        return record(WORKS, torch, sweep=Sweep(findings=list(findings), **usual | fields))

    return build


def outline(old, new):
    return [
        (change.kind, change.id.rpartition("-")[2], change.finding) for change in changes(old, new)
    ]


def test_findings_that_are_new_known_and_gone(run):
    assert outline(run(OLD), run(OLD, NEW)) == [("regressed", "pinv", True)]
    assert outline(run(NEW), run(NEW)) == [("still-failing", "pinv", False)]
    assert outline(run(NEW), run(finding("pinv", also=["inv"]))) == [("changed", "pinv", True)]
    assert outline(run(), run(OLD, torch="2.5.1")) == [("regressed", "old", True)]
    assert outline(run(OLD), run(torch="2.5.1")) == [("gone", "old", False)]
    assert outline(run(OLD), run(selection="sample")) == [("not-compared", "", False)]


def test_a_release_that_lacks_the_subject_neither_regresses_nor_mends(run):
    has, lacks = {"old": "as given"}, {}
    shows = run(OLD, torch="2.5.1", facts=has)
    assert outline(run(facts=lacks), shows) == []
    assert outline(shows, run(torch="2.6.0", facts=lacks)) == []
    assert outline(run(facts=has), shows) == [("regressed", "old", True)]


@pytest.mark.parametrize(
    ("ways", "kinds"),
    [
        (["eager", "eager-vmap"], []),
        (["eager", "eager-vmap-of-grad"], ["regressed", "gone"]),
        ([], ["regressed", "gone"]),  # a record that names none
    ],
)
def test_a_release_that_lacks_the_way_neither_regresses_nor_mends(run, ways, kinds):
    composed = replace(OLD, id="eager-vmap-of-grad-raises-old")
    shows = run(composed, torch="2.5.1", ways=["eager", "eager-vmap", "eager-vmap-of-grad"])
    steps = changes(run(ways=ways), shows) + changes(shows, run(torch="2.6.0", ways=ways))
    assert [change.kind for change in steps] == kinds


def test_only_facts_that_both_sides_have_can_move(run):
    old, new = run(facts={"mm": "fp16", "a": "x"}), run(facts={"mm": "fp32", "b": "x"})
    (change,) = changes(old, new)
    assert (change.kind, change.facts) == ("moved", {"mm": ("fp16", "fp32")})


def test_a_release_with_no_baseline_is_unreviewed_and_other_hardware_is_not_compared(run):
    assert outline(run(**UNSWEPT), run(NEW, **UNSWEPT)) == [("unreviewed", "pinv", False)]
    other = run(OLD, hardware="cpu-b", facts={"mm": "fp32"})
    assert outline(run(facts={"mm": "fp16"}), other) == [("not-compared", "", False)]


def test_the_matrix_fails_on_a_new_finding_and_has_no_answer_after_a_problem(run):
    runs = run(OLD), run(NEW, **UNSWEPT), run(NEW), run(problems=["no op_db"])
    assert [exit_status([each]) for each in runs] == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("findings", "fields"),
    [([NEW], {}), ([], {"problems": ["no op_db"]}), ([], {"facts": {"mm": "fp32"}})],
)
def test_only_a_sweep_that_would_show_it_fixes_it(
    run, record, night, front_page, compare, findings, fields
):
    def is_green(number, reported):
        green = night(number, {"job": [reported]}).exit_code == 0
        assert (front_page()[0], compare("history/1 history")[0] == 0) == (green, green)
        return green

    assert is_green(1, run(facts={"mm": "fp16"}))
    assert not is_green(2, run(*findings, **fields))
    assert not is_green(3, record(WORKS, "2.4.1"))
    assert not is_green(4, run(selection="sample"))
    assert not is_green(5, run(modes=["func"]))
    assert is_green(6, run(facts={"mm": "fp16"}))


def test_hardware_with_no_baseline_does_not_fix_a_new_finding(run, night):
    night(1, {"job": [run(NEW)]})
    assert night(2, {"job": [run(NEW, hardware="cpu-b", baselines={})]}).exit_code == 1


def test_a_night_without_its_sweep_is_red(run, record, night):
    assert night(1, {"job": [run()]}, "--sweep eager").exit_code == 0
    assert night(2, {"job": [record(WORKS, "2.4.1")]}, "--sweep eager").exit_code == 1


@pytest.mark.parametrize(
    ("arrives", "fields"),
    [(NEW, UNSWEPT), (OLD, {"borrowed": ["eager"]})],
    ids=["unreviewed", "known-on-other-hardware"],
)
def test_an_environment_with_no_baseline_of_its_own_is_held_to_its_past(
    run, night, arrives, fields, monkeypatch
):
    def is_green(number, *findings, **more):
        always = finding("always", known=arrives.known or bool(more))
        return night(number, {"job": [run(always, *findings, **fields | more)]}).exit_code == 0

    monkeypatch.setattr("ampsuite.matrix.nightly.NIGHTS_KEPT", 1)
    assert is_green(1) and is_green(2)
    assert not any(is_green(number, arrives) for number in (3, 4, 5))
    assert is_green(6)
    assert not is_green(7, arrives)
    accepted = {"baselines": {"eager": "2.4.1"}, "borrowed": []}
    assert is_green(8, replace(arrives, known=True), **accepted)


def test_a_sweep_from_before_any_baseline_for_its_hardware_is_held_to_the_others(run, night):
    assert night(1, {"job": [run(NEW, hardware="cuda-sm80", baselines={})]}).exit_code == 1


def test_a_sweep_from_before_its_baseline_is_held_to_it(run, save, compare):
    known = {NEW.id: KnownFinding("pinv", "eager", "raises", "", ["2.4.1"])}
    baseline = Baseline({"eager": ["2.4.1"]}, known)
    known_findings.write_baseline(baseline, "cpu-a", Path("sweep-baselines"))
    save("old", run(NEW, baselines={}))
    save("new", run(NEW, finding("other"), baselines={}))
    (change,) = json.loads(compare("old new --json")[1])["changes"]
    assert (change["kind"], change["id"]) == ("regressed", "eager-raises-other")


def test_the_report_lists_what_is_new_first_and_each_finding_has_its_script(run, save, front_page):
    fixed = finding("a-fixed", known=True)
    save("reports", run(OLD, fixed), run(OLD, NEW, torch="2.5.1"))
    green, page = front_page("reports")
    assert (green, "1 new sweep finding" in page) == (False, True)
    bugs = Path("site/bugs.html").read_text(encoding="utf-8")
    places = [bugs.index(f"findings/{each.id}.html") for each in (NEW, OLD, fixed)]
    assert places == sorted(places)
    assert "# the script" in Path(f"site/findings/{NEW.id}.html").read_text(encoding="utf-8")
