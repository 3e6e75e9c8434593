"""What a release offered keeps working, and what it stored keeps opening."""

import json
from pathlib import Path

import pytest
from public_surface import surface

from ampsuite.results.records.read import read_record
from ampsuite.results.records.upgrade import REWORDED
from ampsuite.results.records.write import write_record
from ampsuite.results.site.build import build_report
from ampsuite.runner.execute import execute
from ampsuite.runner.loading import trials

RELEASED = Path(__file__).with_name("released")
RELEASES = {path.stem: json.loads(path.read_bytes()) for path in RELEASED.glob("*.json")}
RECORDS = sorted(RELEASED.glob("records/*.json"))


@pytest.fixture(scope="module")
def today():
    return surface()


@pytest.mark.parametrize("kind", ["names", "flags", "results", "causes"])
@pytest.mark.parametrize("release", RELEASES)
def test_nothing_that_a_release_offered_is_gone(today, release, kind):
    assert [each for each in RELEASES[release][kind] if each not in today[kind]] == []


def still_accepts(then, now):
    """Whether every call that fitted the old parameters fits the new ones."""

    def positional(parameters):
        return [each.rstrip("=") for each in parameters if each[0] != "*"]

    def named(parameters):
        return {each.strip("*=") for each in parameters}

    required = [{each.strip("*") for each in side if each[-1] != "="} for side in (then, now)]
    in_order = positional(now)[: len(positional(then))] == positional(then)
    return in_order and named(then) <= named(now) and required[1] <= required[0]


@pytest.mark.parametrize(
    ("now", "accepts"),
    [("a b= c=", True), ("a= b=", True), ("b= a", False), ("a b", False), ("a *b=", False)],
)
def test_the_rule_for_parameters(now, accepts):
    assert still_accepts(["a", "b="], now.split()) == accepts


@pytest.mark.parametrize("release", RELEASES)
def test_every_call_that_a_release_accepted_is_still_accepted(today, release):
    changed = {
        name: (then, today["names"][name])
        for name, then in RELEASES[release]["names"].items()
        if name in today["names"] and not still_accepts(then.split(), today["names"][name].split())
    }
    assert changed == {}


def test_a_case_file_written_from_a_releases_manual_still_runs():
    (trial,) = trials(RELEASED / "scaled_twice.py")
    assert execute(trial, "cpu").verdict == "reproduced"


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.stem)
def test_a_released_record_opens_whole(path, tmp_path):
    stored = json.loads(path.read_bytes())
    results = json.dumps(stored["results"])
    for then, now in REWORDED.items():
        results = results.replace(then, now)
    stored["results"] = json.loads(results)
    again = json.loads(write_record(read_record(path), tmp_path).read_bytes())
    for result, original in zip(again["results"], stored["results"], strict=True):
        for filled_in in {"raised", "symptom"} - original.keys():
            result.pop(filled_in, None)
    assert again == stored | {"ampsuite": again["ampsuite"]}


def test_released_records_make_a_report(tmp_path):
    assert (len(RECORDS), build_report(RECORDS, tmp_path)) == (3, [])
    assert "2.4.1" in (tmp_path / "index.html").read_text(encoding="utf-8")
