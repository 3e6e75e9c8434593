import json
from pathlib import Path

import pytest

from ampsuite.records import Raised

MOVE = "2.4.1 2.5.1"


def failing(text, verdict="regressed", **fields):
    message = f"RuntimeError: {text} [in step()]"
    return {"verdict": verdict, "message": message, "expected": text, **fields}


@pytest.fixture
def move(record, save):
    """Records a move with a fix and a rewording, in which `ours` does as it is told."""
    old = {"ours": "absent", "mended": "reproduced", "worded": failing("x", "reproduced")}
    save("reports", record(old))

    def to(ours, **fields):
        new = {"ours": ours, "mended": "absent", "worded": failing("y", "reproduced")}
        save("reports", record(new, "2.5.1", **fields))

    return to


def test_the_answer_leads_then_what_blocks_then_what_got_better(compare, move):
    move(failing("lost"))
    status, output, _ = compare(MOVE)
    places = [output.index(words) for words in ("No: 1 change", "ours", "mended", "worded")]
    assert (status, places[0], places) == (1, 0, sorted(places))


def test_any_finding_fails_unless_kinds_are_chosen(compare, move):
    move("absent")
    status, output, _ = compare(MOVE)
    assert (status, output[:19]) == (1, "Yes: nothing blocks")
    for kinds, expected in (("blocking", 0), ("regressed,error", 0), ("error,vanished", 1)):
        assert compare(f"{MOVE} --fail-on {kinds}")[0] == expected
    status, _, errors = compare(f"{MOVE} --fail-on regresed")
    assert (status, "'regresed'" in errors) == (2, True)


def test_what_was_not_seen_fails_whatever_is_chosen_or_accepted(compare, move):
    move("absent", partial=True)
    assert compare(f"{MOVE} --fail-on regressed --write-accepted ok.json")[0] == 1


def test_an_entry_accepts_its_own_change_and_no_other(compare, move, record, save):
    move(failing("lost 3 of 8"))
    compare(f"{MOVE} --write-accepted ok.json --reason TICKET-7")
    gate = f"{MOVE} --accept ok.json"
    move(failing("lost 4 of 8", raised=Raised("RuntimeError", "lost 4 of 8", "step")))
    status, output, _ = compare(gate)
    assert (status, "TICKET-7" in output, "Stale" in output) == (0, True, False)
    move(failing("wrong dtype"))
    assert compare(gate)[0] == 1
    move("absent")
    status, output, _ = compare(gate)
    assert (status, "ours: regressed, torch 2.5.1 on cpu: TICKET-7" in output) == (0, True)
    assert compare(f"{gate} --fail-on findings,stale")[0] == 1
    save("reports", record({"ours": failing("lost 3 of 8")}, "2.6.0", selection="-k ours"))
    assert compare("2.4.1 2.6.0 --accept ok.json")[0] == 1


def test_writing_again_keeps_every_entry_and_its_reason(compare, move, record, save):
    move(failing("lost"))
    save("reports", record({"ours": "error"}, "2.6.0", selection="-k ours"))
    compare(f"{MOVE} --write-accepted ok.json --reason first")
    compare("2.4.1 2.6.0 --write-accepted ok.json --reason second")
    move("absent")
    compare(f"{MOVE} --write-accepted ok.json --reason third")
    entries = json.loads(Path("ok.json").read_text())["accepted"]
    assert [(entry["id"], entry["reason"]) for entry in entries] == [
        ("ours", "first"),
        ("mended", "first"),
        ("worded", "first"),
        ("ours", "second"),
    ]


ENTRY = {"id": "ours", "kind": "regressed", "reason": "known"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"version": 2, "accepted": []}, "its version is 2"),
        ({"name": "mine"}, "not a file of accepted changes"),
        ({"version": 1, "accepted": [ENTRY | {"reason": " "}]}, "entry 1: ours has no reason"),
        ({"version": 1, "accepted": [ENTRY | {"hardwear": "T4"}]}, "unknown key 'hardwear'"),
        ({"version": 1, "accepted": [ENTRY | {"id": ""}]}, "names no result"),
    ],
)
@pytest.mark.parametrize("flag", ["--accept", "--write-accepted"])
def test_a_bad_file_is_refused_and_left_as_it_is(compare, move, content, cause, flag):
    move("regressed")
    Path("ok.json").write_text(json.dumps(content), encoding="utf-16")
    status, _, errors = compare(f"{MOVE} {flag} ok.json")
    assert (status, cause in errors) == (2, True)
    assert json.loads(Path("ok.json").read_bytes()) == content


def test_a_missing_file_is_an_error(compare, move):
    move("absent")
    assert compare(f"{MOVE} --accept nowhere.json")[0] == 2
