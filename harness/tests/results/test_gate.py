import json
from pathlib import Path

import pytest

from ampsuite.results.records.schema import Raised

MOVE = "2.4.1 2.5.1"


def failing(text, verdict="regressed", **fields):
    message = f"RuntimeError: {text} [in step()]"
    return {"verdict": verdict, "message": message, "expected": text, **fields}


@pytest.fixture
def move(record, save):
    """Records a move with a fix and a rewording, in which `ours` does as it is told."""
    old = {"ours": "absent", "fixed": "reproduced", "worded": failing("x", "reproduced")}
    save("reports", record(old))

    def to(ours, **fields):
        new = {"ours": ours, "fixed": "absent", "worded": failing("y", "reproduced")}
        save("reports", record(new, "2.5.1", **fields))

    return to


def test_the_answer_leads_then_what_blocks_then_what_got_better(compare, move):
    move(failing("lost"))
    status, output, _ = compare(MOVE)
    places = [output.index(words) for words in ("No: 1 change", "ours", "fixed", "worded")]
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
        ("fixed", "first"),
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


def away(loss):
    message = (
        f"loss 2 to {loss}, 8 of 8 steps applied; reference run: loss 2 to 1, 8 of 8 steps applied"
    )
    return {"verdict": "regressed", "message": message, "symptom": "its loss ends away"}


def raising(text):
    return lambda value: failing("", raised=Raised("AssertionError", text.format(value), "check"))


@pytest.mark.parametrize(
    "result",
    [
        away,
        raising("loss {} against 1"),
        raising("step 100000: the loss is {}, expected 1.0"),
        raising("Expected 1.0 but got {}. At index (3, 5)"),
    ],
)
def test_an_entry_covers_an_error_of_about_the_size_that_was_reviewed(compare, move, result):
    move(result(1.002))
    compare(f"{MOVE} --write-accepted ok.json")
    for value, status in ((1.003, 0), (1.0001, 0), (1.5, 1), (0.2, 1), (65000, 1), ("nan", 1)):
        move(result(value))
        assert compare(f"{MOVE} --accept ok.json")[0] == status, value


def test_an_entry_without_a_size_still_works_and_is_given_one(compare, move):
    entry = ENTRY | {"failure": "its loss ends away", "torch": None, "hardware": None}
    Path("ok.json").write_text(json.dumps({"version": 1, "accepted": [entry]}))
    move(away(1.002))
    status, output, _ = compare(f"{MOVE} --accept ok.json --fail-on blocking")
    assert (status, "Accepted at any size: 1 change" in output) == (0, True)
    assert "any size" not in compare(f"{MOVE} --write-accepted ok.json --fail-on blocking")[1]
    move(away(65000))
    assert compare(f"{MOVE} --accept ok.json --fail-on blocking")[0] == 1


def test_a_failure_on_both_sides_blocks_once_it_has_grown(compare, record, save):
    for torch, loss in (("2.4.1", 1.002), ("2.5.1", 1.003), ("2.6.0", 65000)):
        save("reports", record({"a": away(loss)}, torch))
    assert [compare(f"2.4.1 {new} --fail-on blocking")[0] for new in ("2.5.1", "2.6.0")] == [0, 1]


def test_the_entries_of_another_move_are_kept_and_are_not_stale(compare, record, save):
    for torch, verdict in (("2.4.1", "absent"), ("2.5.1", "reproduced"), ("2.6.0", "reproduced")):
        save("reports", record({"a": verdict}, torch))
    compare("2.4.1 2.6.0 --write-accepted ok.json")
    reviewed = Path("ok.json").read_text()
    assert compare("2.5.1 2.6.0 --write-accepted ok.json --fail-on blocking,stale")[0] == 0
    assert (Path("ok.json").read_text(), '"a"' in reviewed) == (reviewed, True)
