import json
import shutil
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from random import Random

import pytest

from ampsuite.matrix.nightly import Nights
from ampsuite.results.gate.compare import compare_sides
from ampsuite.results.gate.decision import Gate, exit_status
from ampsuite.results.gate.junit import as_junit, write_junit
from ampsuite.results.gate.render import as_json
from ampsuite.results.history.merge import History
from ampsuite.results.records.schema import CaseText, Curve, Record, Throughput
from ampsuite.results.site.overview import build_overview
from ampsuite.results.torch_bugs import torch_bugs

IDS = "abcd"
WORKS = dict.fromkeys(IDS, "absent")
PLACES = {
    "2.4.1-cpu": {},
    "2.4.1-gpu-east": {"gpu": "A100", "runner": "east"},
    "2.4.1-gpu-west": {"gpu": "A100", "runner": "west"},
}
DAMAGE = ("drop", "cut", "duplicate", "reorder", "future", "undated", "zone", "link")


def test_older_runs_keep_their_verdicts_and_timings_and_not_their_curves(record):
    curved = {"a": {"verdict": "absent", "curves": {"fixed": Curve([1.0])}}}
    runs = [record(curved, throughput=[Throughput("a", "fp32", 1)]) for _ in range(3)]
    (timeline,) = History(reversed(runs), details=True).timelines()
    kept = [entry.record for entry in timeline.entries]
    assert [bool(run.results[0].curves) for run in kept] == [False, False, True]
    assert all(run.throughput for run in kept)


@pytest.mark.parametrize("started", ["2099-01-01T00:00:00Z", "", "yesterday"])
def test_a_misdated_pass_hides_no_failure_and_is_named(record, started):
    (timeline,) = History(
        [record(WORKS, started=started), record(WORKS | {"a": "error"})]
    ).timelines()
    assert (timeline.results["a"].verdict, timeline.problems[0].kind) == ("error", "misdated")


def test_a_slow_failure_stands_under_a_run_that_left_it_out(record):
    runs = record({"a": "absent", "slow": "error"}), record({"a": "absent"}, too_slow=["slow"])
    (timeline,) = History(runs).timelines()
    assert (timeline.results["slow"].verdict, timeline.lost) == ("error", {})


@pytest.mark.parametrize("later", ["2.4.1", "2.5.1"])
@pytest.mark.parametrize("lesser", [{}, {"bug": "error"}, {"bug": "unsupported"}])
def test_a_bug_that_was_not_seen_is_not_fixed(record, save, front_page, later, lesser):
    cases = {"bug": CaseText(family="torch-bugs")}
    runs = (
        record(WORKS | {"bug": "reproduced"}, "2.4.1", cases=cases),
        record(WORKS | lesser, later),
    )
    save("reports", *runs)
    green, _ = front_page("reports")
    (bug,) = torch_bugs(History(runs).timelines())
    assert bug.status in ("present", "cannot-run")
    assert green == ((later, lesser) == ("2.5.1", {"bug": "unsupported"}))
    (bug,) = torch_bugs(History([*runs, record({"bug": "absent"}, "2.6.0")]).timelines())
    assert bug.status == "fixed"


def test_an_unreadable_record_spoils_the_headline(record, save, front_page):
    _, newest = save("reports", record(WORKS), record(WORKS))
    assert front_page("reports")[0]
    newest.write_bytes(newest.read_bytes()[:99])
    assert not front_page("reports")[0]


@dataclass
class Stored:
    night: int
    job: str
    record: Record
    damage: str | None


def random_run(chance, record, place):
    verdicts = ["absent"] * 8 + ["regressed", "error", "unsupported"]
    results = {name: chance.choice(verdicts) for name in IDS}
    some = {name: results[name] for name in chance.sample(IDS, 2)}
    return chance.choice(
        [record(results, **place), record(WORKS, **place)] * 4
        + [
            record(some, **place),
            record(some, **place, partial=True),
            record(some, **place, selection=f"-k {''.join(sorted(some))}"),
            record({"environment": "error"}, "2.4.1", "cuda" if place else "cpu"),
        ]
    )


def damaged(run, damage):
    elsewhere = datetime.fromisoformat(run.started).astimezone(timezone(timedelta(hours=14)))
    dates = {"future": "2099-01-01T00:00:00Z", "undated": "", "zone": elsewhere.isoformat()}
    return replace(run, started=dates.get(damage, run.started))


def is_unfixed(stored):
    """The truth, from the true order. A failure whose only record is gone cannot be known."""
    failing = set()
    for each in stored:
        for result in each.record.results:
            if result.verdict == "absent":
                failing.discard((each.job, result.id))
            elif not result.ok and result.id in IDS and each.damage != "drop":
                failing.add((each.job, result.id))
    return bool(failing)


@pytest.mark.parametrize("seed", range(4))
def test_an_unfixed_failure_is_never_green_and_the_readers_agree(record, save, seed):
    outcomes = set()
    for trial in range(75):
        chance, root = Random(f"{seed} {trial}"), Path(str(trial))
        jobs = chance.sample(list(PLACES), chance.randint(1, 3))
        stored = [Stored(0, job, record(WORKS, **PLACES[job]), None) for job in jobs]
        last = chance.randint(1, 3)
        for night in range(1, last + 1):
            for job in jobs:
                damage = chance.choice(DAMAGE) if chance.random() < 0.3 else None
                stored.append(Stored(night, job, random_run(chance, record, PLACES[job]), damage))
        for each in (each for each in stored if each.damage != "drop"):
            folder = root / "all" / str(each.night) / f"records-{each.job}"
            (file,) = save(folder, damaged(each.record, each.damage))
            if each.damage == "cut":
                file.write_bytes(file.read_bytes()[: chance.randrange(200)])
            elif each.damage == "reorder":
                file.rename(file.with_name(f"{chance.random()}.json"))
            elif each.damage == "link":
                away = root / f"away-{each.night}-{each.job}"
                file.parent.rename(away)
                file.parent.symlink_to(away.absolute())
            elif each.damage == "duplicate":
                again = root / "all" / str(last) / folder.name
                again.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, again / f"again-{file.name}")

        history = History()
        history.read(root / "all")
        report = build_overview(history.timelines(), problems=history.general_problems()).green
        diffs, _ = compare_sides(str(root / "all/0"), str(root / "all"), root)
        tonight = root / "all" / str(last)
        tonight.mkdir(exist_ok=True)
        nights = Nights(root / "all", last, tonight.rename(root / "tonight"), jobs)
        nightly = Gate(nights.compare(), fail_on=frozenset({"findings", "still-failing"})).passes
        its_report = build_overview(
            nights.history.timelines(), problems=nights.history.general_problems()
        ).green

        assert Gate(diffs).passes == report, (trial, stored)
        assert nightly == its_report, (trial, stored)
        assert not (is_unfixed(stored) and (report or nightly)), (trial, stored)
        # The nightly also knows which jobs were due, and the order of the nights.
        if not {each.damage for each in stored} & {"drop", "future", "undated"}:
            assert nightly == report, (trial, stored)
        outcomes.add((is_unfixed(stored), report))
    assert outcomes == {(True, False), (False, False), (False, True)}


NO_REFERENCE = {"verdict": "regressed", "symptom": "the reference run does not learn"}
# What may become of a team's case, and whether it has then been seen to be right.
FATES = [
    *[({"ours[fp16]": "absent", "ours[bf16]": "absent"}, True)] * 6,
    ({"ours[fp16]": "absent", "ours[bf16]": "unsupported"}, True),
    ({"ours[fp16]": "unsupported", "ours[bf16]": "unsupported"}, False),
    ({"ours[fp16]": NO_REFERENCE, "ours[bf16]": NO_REFERENCE}, False),
    ({"ours[fp16]": "regressed", "ours[bf16]": "absent"}, False),
    ({"ours[fp16]": "error", "ours[bf16]": "absent"}, False),
    ({"ours": "error"}, False),
    ({"ours": "unsupported"}, False),
]


@pytest.mark.parametrize("seed", range(2))
def test_no_reader_passes_what_was_expected_and_not_seen_to_be_right(record, save, seed):
    def run(chance, fate, torch):
        texts = {name: CaseText(family="range") for name in IDS}
        if "ours" not in fate:  # a case that cannot be imported has no text
            texts["ours"] = CaseText(family="mine", folder=chance.choice(["", "mine"]))
        return record(WORKS | fate, torch, cases=texts, partial=chance.random() < 0.1)

    outcomes = set()
    for trial in range(60):
        chance, root = Random(f"{seed} {trial}"), Path(str(trial))
        fate, is_right = chance.choice(FATES)
        old = run(chance, chance.choice([fate, fate, *(each for each, _ in FATES)]), "2.4.1")
        new = run(chance, fate, "2.5.1")
        is_right &= not new.partial
        save(root, old, new)
        save(root / "tonight/records-job", new)
        write_junit([new], root / "run.xml")
        nights = Nights(root / "history", 1, root / "tonight", ["job"])
        alone = (
            exit_status([new]) == 0,
            not is_red((root / "run.xml").read_text()),
            build_overview(History([new]).timelines()).green,
            Gate(nights.compare(), fail_on=frozenset({"findings", "still-failing"})).passes,
        )
        assert set(alone) == {is_right}, (trial, new)

        gate = Gate(compare_sides("2.4.1", "2.5.1", root)[0], fail_on=frozenset({"blocking"}))
        data = json.loads(as_json(gate))
        moved = {gate.passes, not is_red(as_junit(gate)), data["passes"], data["answer"] == "yes"}
        assert moved in ({False}, {is_right}), (trial, old, new)
        if old.results == new.results and not old.partial:
            assert gate.passes == is_right, (trial, old, new)
        outcomes.add((is_right, gate.passes))
    assert outcomes == {(False, False), (True, False), (True, True)}


def is_red(junit):
    return "<failure" in junit or "<error" in junit
