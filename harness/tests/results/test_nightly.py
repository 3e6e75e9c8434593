import json
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ampsuite.common.releases import RELEASES
from ampsuite.errors import UserError
from ampsuite.matrix import nightly
from ampsuite.results.records.schema import Comparison, Environment, Ratio, Result, Throughput

WORKS = {"a": "absent", "b": "absent", "c": {"verdict": "absent", "facts": {"mm": "fp16"}}}
FAILS = WORKS | {"a": "regressed"}
BROKEN = {"environment": {"verdict": "error", "message": "no disk"}}


def plan(**variables):
    variables = {"GPU_RUNNERS": "", "AMPSUITE_NIGHTLY_INDEX": "", **variables}
    output = CliRunner().invoke(nightly.app, ["plan"], env=variables, catch_exceptions=False).stdout
    return dict(line.split("=", 1) for line in output.splitlines() if "=" in line)


def test_with_no_label_nothing_waits_for_a_gpu_runner():
    jobs = json.loads(plan()["jobs"])
    assert [job["torch"] for job in jobs] == [*(row.torch for row in RELEASES), "latest"]
    assert {(*job["runner"], job["device"]) for job in jobs} == {("ubuntu-latest", "cpu")}
    profiles = {job["torch"]: job["profiles"] for job in jobs}
    assert [profiles[n] for n in ("2.3.1", "2.4.1", "latest")] == ["all", *["all,cuda-rules"] * 2]
    newest = RELEASES[-1].torch
    assert [job["reference"] for job in jobs] == [*[newest] * (len(RELEASES) - 1), "", newest]


def test_each_label_gets_each_release_and_must_use_its_gpu():
    jobs = json.loads(plan(GPU_RUNNERS="a100, t4", AMPSUITE_NIGHTLY_INDEX="file:///x")["jobs"])
    assert len({job["name"] for job in jobs}) == 3 * (len(RELEASES) + 2)
    assert {job["device"] for job in jobs if "self-hosted" in job["runner"]} == {"cuda"}


@pytest.mark.parametrize(
    ("runners", "releases", "reference"),
    [
        ("t4<2.11", "2.4.1 2.10.0", "2.10.0"),
        ("t4 >= 2.7, < 2.11, a100", "2.10.0", None),
        ("t4>=2.7", "2.10.0 2.16.0 latest", "2.16.0"),
        ("t4==2.4.* t4==2.16", "2.4.1 2.16.0", "2.16.0"),
    ],
)
def test_a_runners_releases_can_be_chosen(runners, releases, reference):
    jobs = json.loads(plan(GPU_RUNNERS=runners, AMPSUITE_RELEASES="2.4,2.10,2.16,latest")["jobs"])
    on_t4 = [job for job in jobs if job["label"] == "t4"]
    assert [job["torch"] for job in on_t4] == releases.split()
    assert {job["reference"] for job in on_t4} == {"", reference or ""}
    assert sum(job["device"] == "cpu" for job in jobs) == 4


@pytest.mark.parametrize("runners", ['["a100"]', "t4=2.4", "t4<", "<2.11", "t4<new", "t4<1"])
def test_a_runner_that_would_get_no_job_is_refused(runners):
    with pytest.raises(UserError, match=r"write labels as|admits none of 1\.13\.1"):
        plan(GPU_RUNNERS=runners)


def test_a_teams_releases_replace_the_table():
    Path("pyproject.toml").write_text('[tool.ampsuite]\nreleases = ["latest", "2.4"]')
    jobs = json.loads(plan()["jobs"])
    assert [(job["torch"], job["reference"]) for job in jobs] == [
        ("latest", "2.4.1"),
        ("2.4.1", ""),
    ]


def test_a_broken_night_does_not_hide_a_regression(night, record):
    assert night(8, {"job": [record(WORKS)]}).exit_code == 0
    broken = night(9, {"job": [record(BROKEN, "2.4.1")]})
    assert (broken.exit_code, "Regressed" in broken.stdout) == (1, False)
    for _attempt in range(2):  # a night that is run again is not compared with itself
        assert "absent -> regressed" in night(10, {"job": [record(FAILS)]}).stdout


@pytest.mark.parametrize(
    "lapsed",
    [
        FAILS,
        WORKS | {"a": "unsupported"},
        WORKS | {"c": {"verdict": "absent", "facts": {"mm": "fp32"}}},
        {"b": "absent", "c": WORKS["c"]},
    ],
)
def test_what_went_wrong_stays_red_until_it_is_fixed_or_accepted(
    night, record, front_page, monkeypatch, lapsed
):
    monkeypatch.setattr(nightly, "NIGHTS_KEPT", 2)

    def is_green(number, results, options=""):
        torch = f"2.9.0.dev{number}"
        done = night(number, {"job": [record(results, torch, channel="nightly")]}, options)
        assert front_page()[0] == (done.exit_code == 0)
        return done.exit_code == 0

    assert is_green(1, WORKS)
    assert not any(is_green(n, lapsed, "--write-accepted ok.json") for n in range(2, 6))
    assert is_green(6, lapsed, "--accept ok.json")
    assert is_green(7, WORKS)
    assert {folder.name for folder in Path("history").iterdir()} == {"6", "7"}


def test_a_copy_of_an_older_record_fixes_nothing(night, record):
    passed = record(WORKS)
    runs = passed, record(FAILS), passed
    assert [night(n, {"job": [run]}).exit_code for n, run in enumerate(runs)] == [0, 1, 1]


def test_a_mostly_unsupported_environment_is_not_green(night, record, front_page):
    done = night(1, {"job": [record(WORKS | {"a": "unsupported", "b": "unsupported"})]})
    assert (done.exit_code, "2 of 3" in done.stdout, front_page()[0]) == (1, True, False)


@pytest.mark.parametrize("labelled", [True, False])
def test_two_runners_with_the_same_gpu_are_two_environments(night, record, front_page, labelled):
    def jobs(east):
        return {
            f"2.4.1-gpu-{name}": [record(results, gpu="A100", runner=name if labelled else None)]
            for name, results in (("east", east), ("west", WORKS))
        }

    assert night(1, jobs(WORKS)).exit_code == 0
    assert "A100 [east]` | `a` | absent -> regressed" in night(2, jobs(FAILS)).stdout
    assert not front_page("history")[0]


def test_a_history_from_before_the_labels_is_still_compared_with(night, record, save):
    (file,) = save("old", record(WORKS, gpu="A100"))
    Path("history/1").mkdir(parents=True)
    file.rename(f"history/1/{file.name}")
    done = night(2, {"2.4.1-gpu-a": [record(FAILS, gpu="A100", runner="a")]})
    assert ("absent -> regressed" in done.stdout, "1 finding " in done.stdout) == (True, True)


@pytest.mark.parametrize("ran_before", [True, False])
def test_the_night_after_a_gpu_install_is_repaired_is_green(night, record, front_page, ran_before):
    job = "2.4.1-gpu-a100"
    if ran_before:
        night(1, {job: [record(WORKS, gpu="A100")]})
    broken = night(2, {job: [record(BROKEN, "2.4.1", "cuda")]})
    assert (broken.exit_code, "never reported" in broken.stdout) == (1, False)
    assert night(3, {job: [record(WORKS, gpu="A100")]}).exit_code == 0
    assert front_page()[0]


@pytest.mark.parametrize(
    ("name", "case"), [("x", "x"), ("x[throughput]", "x"), ("throughput",) * 2]
)
def test_a_failed_import_or_timing_is_fixed_when_it_works_again(night, record, name, case):
    scenario = Result("x[one]", "x", "absent", True, "cpu", scenario="one")

    def status(number, results, figures=()):
        run = record(WORKS, throughput=list(figures))
        return night(number, {"job": [replace(run, results=run.results + results)]}).exit_code

    failed = Result(name, case, "error", False, "cpu")
    assert status(1, [failed] if name == "x" else [scenario, failed]) == 1
    assert status(2, [] if name == "x" else [scenario]) == 1
    assert status(3, [scenario], [Throughput("x", "fp32", 1)]) == 0


def test_silent_jobs_and_damaged_files_are_findings(night, record, front_page):
    nothing = night(1, {"one": [], "two": []})
    assert (nothing.exit_code, "`job one`" in nothing.stdout) == (1, True)
    damaged = night(2, {"one": [record(WORKS)], "two": "{"})
    assert damaged.exit_code == 1
    assert "truncated or damaged" in damaged.stdout
    assert "job two it never reported" in front_page()[1]
    assert night(3, {"one": [record(WORKS)], "two": [record(WORKS, "2.5.1")]}).exit_code == 0


def test_an_environment_is_expected_for_as_long_as_its_job(night, record):
    def jobs(*devices, retired=False):
        planned = {"kept": [record(WORKS, device=device) for device in devices]}
        return planned if retired else planned | {"old": [record(WORKS, "2.3.1")]}

    assert night(1, jobs("cpu", "t4")).exit_code == 0
    assert [night(number, jobs("cpu")).exit_code for number in (2, 3)] == [1, 1]
    assert [night(n, jobs("cpu", "t4", retired=True)).exit_code for n in (4, 5)] == [1, 0]


def test_a_crashed_paired_timing_is_a_finding_on_its_night(night, record, front_page):
    def jobs(ratio):
        paired = Comparison(Environment("2.3.1", "cpu"), [ratio])
        return {"job": [record(WORKS)], "ab": [record({}, comparison=paired)]}

    assert night(1, jobs(Ratio("mlp", "error", message="killed"))).exit_code == 1
    green, page = front_page()
    assert (green, "mlp: killed" in page, "Nothing:" in page) == (False, True, False)
    assert night(2, jobs(Ratio("resnet", "same", 1.0))).exit_code == 0


TIMED = {"throughput": [Throughput("net", "fp16", 100)]}
UNUSABLE = {"environment": {"verdict": "error", "message": "too old", "cause": "gpu-unsupported"}}


@pytest.fixture
def t4_night(save):
    """Publishes a night as it is really planned, given what each release left on a runner."""

    def publish(number, by_release, options=""):
        tonight = Path(f"tonight-{number}")
        for release, (on_the_cpu, *on_the_t4) in by_release.items():
            save(tonight / f"records-{release}-cpu", on_the_cpu)
            save(tonight / f"records-{release}-gpu-t4", *on_the_t4)
        words = f"publish --tonight {tonight} --history history --site site --night {number}"
        words += f" --gpu-runners t4 --releases {','.join(by_release)} {options}"
        return CliRunner().invoke(nightly.app, words.split(), catch_exceptions=False)

    return publish


@pytest.fixture
def release(record, timing):
    def build(torch, results=WORKS, *, against=None, ratio=1.0):
        t4 = {"gpu": "T4", "runner": "t4"}
        runs = [
            record(WORKS, torch),
            record(results, torch, **t4, **TIMED if results is WORKS else {}),
        ]
        return runs + ([timing(against, torch, {"net fp16": ratio}, **t4)] if against else [])

    return build


def test_a_release_that_a_runner_cannot_use_is_red_only_if_it_worked_there(t4_night, release):
    def status(number, old):
        crashed = {"against": "2.11.0", "ratio": None} if old is WORKS else {}
        runs = {"2.10.0": release("2.10.0", old, **crashed), "2.11.0": release("2.11.0", UNUSABLE)}
        done = t4_night(number, runs)
        assert "too old" in done.stdout
        assert ("Not timed in pairs" in done.stdout) == (old is WORKS)
        return done.exit_code

    nightly_results = [WORKS, WORKS, UNUSABLE, UNUSABLE, WORKS]
    assert [status(n, old) for n, old in enumerate(nightly_results, 1)] == [0, 0, 1, 1, 0]


def test_no_sweep_is_due_where_the_release_cannot_run(t4_night, release):
    summary = t4_night(1, {"2.11.0": release("2.11.0", UNUSABLE)}, "--sweep eager").stdout
    (unswept,) = [line for line in summary.splitlines() if "has not run tonight" in line]
    assert "on cpu" in unswept


def test_a_paired_timing_that_is_due_and_missing_is_a_finding(t4_night, release):
    def publish(number, against):
        runs = {"2.10.0": release("2.10.0", against=against), "2.11.0": release("2.11.0")}
        return t4_night(number, runs)

    assert publish(1, "2.11.0").exit_code == 0
    missing = publish(2, None)
    assert (missing.exit_code, "job 2.10.0-gpu-t4" in missing.stdout) == (1, True)


def test_only_the_newest_release_is_red_for_being_slower_and_that_can_be_accepted(
    t4_night, release
):
    def publish(number, oldest, middle, options=""):
        runs = {
            "2.9.1": release("2.9.1", against="2.11.0", ratio=oldest),
            "2.10.0": release("2.10.0", against="2.11.0", ratio=middle),
            "2.11.0": release("2.11.0"),
        }
        done = t4_night(number, runs, options)
        return done.exit_code, "2.0 times the step time" in done.stdout

    assert publish(1, 0.5, 1.0) == (0, True)
    assert publish(2, 0.5, 0.5, "--write-accepted ok.json") == (1, True)
    assert publish(3, 0.5, 0.5, "--accept ok.json")[0] == 0
    assert publish(4, 1.0, 1.0) == (0, False)
