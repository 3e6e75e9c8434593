"""Records and accepted changes that an earlier ampsuite stored mean what they meant then."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from ampsuite.results.gate.accepted import read_accepted
from ampsuite.results.gate.decision import exit_status
from ampsuite.results.records.read import read_record
from ampsuite.results.records.schema import CaseText, Raised
from ampsuite.results.records.upgrade import REWORDED, upgrade_text

MOVE = "2.4.1 2.5.1 --fail-on blocking"
TEAM = {"ours": CaseText(family="mine", folder="mine")}
# Each failure as ampsuite 0.1.0 stored it, and as it is stored now.
FAILURES = [
    ("its loss ends away from its twin's", "its loss ends away from the reference run's"),
    ("its weights differ from its twin's", "its weights differ from the reference run's"),
    ("its twin does not learn", "the reference run does not learn"),
    ("torch's own start-up check refuses the card", "torch's own start-up check refuses the GPU"),
]


def failing(symptom, verdict="regressed"):
    return {"verdict": verdict, "message": symptom, "symptom": symptom, "expected": symptom}


def accepting(**entry):
    entries = [{"id": "ours", "reason": "reviewed", **entry}]
    Path("ok.json").write_text(json.dumps({"version": 1, "accepted": entries}))
    return f"{MOVE} --accept ok.json"


@pytest.mark.parametrize(("then", "now"), FAILURES)
def test_a_reworded_failure_is_no_change(compare, record, save, then, now):
    old, new = ({"a": failing(text, "reproduced")} for text in (then, now))
    save("reports", record(old), record(new, "2.5.1"))
    assert json.loads(compare(f"{MOVE} --json")[1])["changes"] == []


@pytest.mark.parametrize(("then", "now"), FAILURES)
def test_an_old_entry_accepts_the_same_failure_and_no_other(compare, record, save, then, now):
    gate = accepting(kind="regressed", failure=then)
    save("reports", record({"ours": "absent"}))
    for symptom, status in ((then, 0), (now, 0), ("most of its steps move no weight", 1)):
        save("reports", record({"ours": failing(symptom)}, "2.5.1"))
        assert compare(gate)[0] == status


@pytest.mark.parametrize("reason", ["needs a CUDA card", "needs a CUDA GPU"])
def test_an_old_entry_accepts_a_skip_in_either_wording(compare, record, save, reason):
    """A team's own skip reason may keep the old words, and `run` judges it before it is stored."""
    gate = accepting(kind="unsupported", failure="needs a CUDA card")
    results = {"a": "absent", "ours": {"verdict": "unsupported", "message": reason}}
    runs = [record(results, torch, cases=TEAM) for torch in ("2.4.1", "2.5.1")]
    save("reports", *runs)
    assert (compare(MOVE)[0], compare(gate)[0]) == (1, 0)
    assert (exit_status(runs), exit_status(runs, read_accepted(Path("ok.json")))) == (1, 0)


def test_a_reference_that_never_learned_gives_no_answer(compare, record, save):
    old = {"verdict": "regressed", "message": "its twin does not learn (loss 2 to 2)"}
    new = failing("the reference run does not learn")
    save("reports", record({"a": old}), record({"a": new}, "2.5.1"))
    assert json.loads(compare(f"{MOVE} --json")[1])["answer"] == "unknown"


def test_a_failure_that_was_stored_only_as_a_message_is_taken_apart(record, save):
    results = {
        "raises": {"verdict": "reproduced", "message": "ValueError: a: b [in step()]"},
        "silent": {"verdict": "reproduced", "message": "it drifts: by 3", "expected": "it drifts"},
    }
    raises, silent = read_record(*save("old", record(results))).results
    assert (raises.raised, silent.symptom) == (Raised("ValueError", "a: b", "step"), "it drifts")


def test_a_credential_in_an_old_record_reaches_no_accepted_file(compare, record, save):
    save("reports", record({"a": "absent"}))
    run = record({"a": failing("HERE")}, "2.5.1")
    (file,) = save("reports", replace(run, selection="-k HERE"))
    token = "hf_" + "aBcd" * 8
    file.write_text(file.read_text().replace("HERE", f"refused {token}"))
    compare(f"{MOVE} --write-accepted ok.json")
    assert "refused <secret>" in Path("ok.json").read_text()
    assert token not in repr(read_record(file))


def test_upgrading_twice_changes_nothing():
    assert [upgrade_text(new) for new in REWORDED.values()] == list(REWORDED.values())


def test_the_source_uses_each_new_wording_and_no_old_one():
    """If this fails after a rewording, `REWORDED` needs a row, or old records show a change."""
    root = Path(__file__).parents[3]
    files = [*root.glob("harness/ampsuite/**/*.py"), *root.glob("cases/**/*.py")]
    source = "".join(file.read_text(encoding="utf-8") for file in files if file.stem != "upgrade")
    assert [new for new in REWORDED.values() if new not in source] == []
    assert [old for old in REWORDED if old in source] == []
