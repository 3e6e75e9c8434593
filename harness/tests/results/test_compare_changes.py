import pytest

from ampsuite.results.gate.changes import changes
from ampsuite.results.gate.compare import compare_pair, compare_timelines
from ampsuite.results.gate.signatures import stable_wording
from ampsuite.results.history.merge import History
from ampsuite.results.records.schema import Comparison

STEADY = {"steady": "absent"}
BROKEN = {"environment": {"verdict": "error", "message": "no disk"}}


def kinds(old, new):
    return [(change.kind, change.id) for change in changes(old, new)]


def outline(old, new):
    diffs = compare_timelines(History(old).timelines(), History(new).timelines(), compare_pair)
    return {diff.name: [change.kind for change in diff.changes] for diff in diffs}


@pytest.mark.parametrize(
    ("old", "new", "kind", "finding", "known"),
    [
        ("absent", "regressed", "regressed", True, False),
        ("absent", "reproduced", "regressed", True, True),
        ("reproduced", "absent", "vanished", True, True),
        ("reproduced", "vanished", "vanished", True, False),
        ("reproduced", "changed", "changed", True, False),
        ("reproduced", "fix-broken", "fix-broken", True, False),
        ("absent", "error", "error", True, False),
        ("absent", "unsupported", "unsupported", True, False),
        ("regressed", "unsupported", "unsupported", True, False),
        ("absent", None, "missing", True, False),
        (None, "regressed", "regressed", True, False),
        (None, "reproduced", "added", False, False),
        ("unsupported", "reproduced", "supported", False, False),
        ("regressed", "regressed", "still-failing", False, False),
        ("regressed", "absent", "recovered", False, False),
    ],
)
def test_transitions(record, old, new, kind, finding, known):
    sides = [record(STEADY | ({"a": verdict} if verdict else {})) for verdict in (old, new)]
    (change,) = changes(*sides)
    assert (change.kind, change.finding, change.known) == (kind, finding, known)
    assert (change.id, change.old, change.new) == ("a", old, new)


def test_a_known_failure_that_takes_another_form_in_another_release(record):
    def failing(message, torch):
        return record(
            {"a": {"verdict": "reproduced", "message": message, "expected": message}}, torch
        )

    assert kinds(failing("no text", "2.9.1"), failing("grad_scale", "2.10.0")) == [("changed", "a")]
    assert kinds(failing("lost 3", "2.9.1"), failing("lost 4.5e-3", "2.10.0")) == []


def test_a_moved_op(record):
    old, new = (
        record({"policy": {"verdict": "absent", "facts": facts}})
        for facts in ({"mm": "fp16", "sum": "fp32", "add": "x"}, {"mm": "fp16", "sum": "fp16"})
    )
    (change,) = changes(old, new)
    assert (change.kind, change.facts) == ("moved", {"add": ("x", None), "sum": ("fp32", "fp16")})


def test_an_environment_level_problem_is_told_once(record):
    full = record({"a": "absent", "b": "reproduced", "c": "absent"})
    assert kinds(full, record(BROKEN)) == [("environment", "")]
    assert kinds(full, record({})) == [("incomplete", "")]
    assert kinds(full, record({"a": "unsupported"})) == [("incomplete", "")]
    assert kinds(full, record({"a": "absent"}, partial=True)) == [("incomplete", "")]
    assert kinds(full, record({"a": "absent"}, selection="-k a")) == [("unchecked", "")]
    assert kinds(record(BROKEN), full) == [("not-compared", "")]
    assert kinds(record({"a": "absent"}, partial=True), full) == []


def test_the_same_selection_can_lose_a_result(record):
    old, new = record(STEADY | {"a": "absent"}, selection="-k a"), record(STEADY, selection="-k a")
    assert kinds(old, new) == [("missing", "a")]


def test_a_slow_result_is_not_missing_from_a_default_run(record):
    night = record({"a": "absent", "slow": "absent"})
    assert changes(night, record({"a": "absent"}, too_slow=["slow"])) == []


def test_environments_pair_by_release_and_a_channel_follows_its_version(record):
    old = [record(STEADY), record(STEADY, "2.5.1"), record(STEADY, "2.5.1", channel="latest")]
    new = [record(BROKEN, "2.4.1"), record({"steady": "regressed"}, "2.6.0", channel="latest")]
    new.append(record({}, "2.5.1", comparison=Comparison(old[0].environment, [])))
    assert outline(old, new) == {
        "torch 2.4.1 on cpu": ["environment"],
        "torch 2.5.1 on cpu": ["incomplete"],
        "torch latest (2.5.1) -> latest (2.6.0) on cpu": ["regressed"],
    }


def test_two_releases_pair_by_hardware(record):
    old = [record(STEADY, "2.4.1", device) for device in ("cpu", "cuda")]
    new = [record({"steady": "reproduced"}, "2.5.1", "cuda"), record(STEADY, "2.5.1")]
    assert outline(old, new) == {
        "torch 2.4.1 -> 2.5.1 on cpu": [],
        "torch 2.4.1 -> 2.5.1 on cuda": ["regressed"],
    }


def test_one_build_does_not_hide_another(record):
    old = [record(STEADY, "2.4.1+cpu"), record(STEADY)]
    new = [record({"steady": "regressed"}, "2.4.1+cpu"), record(STEADY)]
    assert outline(old, new)["torch 2.4.1+cpu on cpu"] == ["regressed"]


def test_a_narrow_rerun_does_not_hide_the_full_run_before_it(record):
    old = [record(STEADY | {"a": "absent", "b": "absent"}), record(STEADY, selection="-k steady")]
    new = [
        record(STEADY | {"a": "regressed", "b": "error"}),
        record({"b": "absent"}, selection="b"),
    ]
    assert outline(old, new) == {"torch 2.4.1+cu121 on cpu": ["regressed"]}


def test_stable_wording():
    assert stable_wording("lost 1e-5 at /a/b.py:12, 0x7f") == stable_wording(
        "lost 3 at C:\\c:9, 0x1"
    )
    assert stable_wording("got float16") != stable_wording("got float32")
    assert stable_wording("input/weight") != stable_wording("input/bias")
