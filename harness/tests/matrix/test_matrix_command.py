from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from ampsuite.common.releases import RELEASES
from ampsuite.matrix.envs import disk
from ampsuite.results.history.merge import History
from ampsuite.results.records.read import find_records, read_record
from ampsuite.results.records.schema import MODES

NEWEST = RELEASES[-1].torch


def recorded():
    records = map(read_record, find_records(Path("reports/runs")))
    return {(r.environment.torch, r.environment.device): r for r in records}


def test_each_release_gets_its_environment_and_its_profiles(command, machine):
    machine.plan({"2.4.1": {"fused-adam[a]": ["reproduced", "it broke"]}})
    ran = command("matrix", "--torch", "2.4.1,latest", "--gpu", "k80,t4", "-k", "a or b", "--slow")
    assert ran.status == 0, ran.errors
    assert set(recorded()) == {(t, d) for t in ("2.4.1", NEWEST) for d in ("cpu", "k80", "t4")}
    assert recorded()[NEWEST, "cpu"].environment.channel == "latest"
    assert {"--slow", "-k", "a or b"} <= set(machine.runs()[0]["words"])
    assert ["2.4.1", "NO", "yes"] in [line.split() for line in ran.output.splitlines()]
    assert f"2.4.1 -> {NEWEST}, known failures are fixed: fused-adam" in ran.output
    assert NEWEST in Path("reports/index.html").read_text()


def test_a_finding_exits_1_and_its_text_stays_text(command, machine):
    machine.plan({"2.4.1": {"fused-adam[a]": ["regressed", "[/bold] :fire: \x1b]0;title\x07"]}})
    ran = command("matrix", "--torch", "2.4.1,2.6.0", "--no-report", "--junitxml", "ci/junit.xml")
    suites = ElementTree.parse("ci/junit.xml").getroot()
    assert [(each.get("failures"), each.get("errors")) for each in suites] == [
        ("1", "0"),
        ("0", "1"),
    ]
    ran = command("matrix", "--torch", "2.4.1", "--no-report")
    assert ran.status == 1
    assert "fused-adam[a] regressed: [/bold] :fire: \\x1b]0;title\\x07" in ran.output


def test_broken_environments_are_their_environments_errors(command, machine, monkeypatch):
    monkeypatch.setenv("AMPSUITE_RUNNER", "rack-7")
    machine.plan({"2.4.1": "crash"})
    ran = command("matrix", "--torch", "2.6.0,2.4.1,2.5.1", "--python", "absent", "--no-report")
    assert ran.status == 2
    results = {torch: record.results for (torch, _), record in recorded().items()}
    assert [result.verdict for result in results.pop("2.5.1")] == ["absent"]
    causes = {"2.6.0": "no version of torch", "2.4.1": "signal 6", "unknown": "no interpreter"}
    for torch, cause in causes.items():
        (result,) = results[torch]
        assert (result.id, result.verdict) == ("environment", "error")
        assert cause in result.message
        assert recorded()[torch, "cpu"].environment.runner == "rack-7"
    assert "regressed" not in ran.output


def test_an_environment_in_which_nothing_ran_is_not_green(command, machine):
    machine.plan({"2.4.1": {"fused-adam[a]": ["unsupported", "no card"]}})
    ran = command("matrix", "--torch", "2.4.1", "--no-report")
    assert (ran.status, "no case ran" in ran.output) == (2, True)


def test_what_a_run_leaves_unsaid_is_an_error(command, monkeypatch):
    monkeypatch.setenv("STAND_IN_FORGETS", "t4")
    monkeypatch.setenv("STAND_IN_STATUS", "2")
    ran = command("matrix", "--torch", "2.4.1", "--gpu", "k80,t4", "--no-report")
    assert ran.status == 2
    assert "no record for this profile" in ran.output
    assert "exited with status 2" in ran.output


@pytest.mark.parametrize(("plan", "status"), [("killed", 2), ("interrupt-late", 130)])
def test_what_a_stopped_run_had_judged_is_kept(command, machine, plan, status):
    machine.plan({"2.4.1": plan})
    ran = command("matrix", "--torch", "2.4.1", "--no-report")
    records = list(map(read_record, find_records(Path("reports/runs"))))
    assert [r.results[0].id for r in records if r.partial] == ["fused-adam[a]"]
    assert (ran.status, "signal 9" in ran.output) == (status, plan == "killed")


def test_a_refused_selection_ends_the_matrix(command, machine):
    machine.plan({"2.4.1": "refuse"})
    ran = command("matrix", "--torch", "2.4.1,2.5.1", "-k", "ranker")
    assert (ran.status, ran.errors.splitlines()[-1]) == (2, "ampsuite: nothing is called ranker")
    assert len(machine.runs()) == 1


def test_the_settings_make_a_bare_command_and_flags_win(command, machine, monkeypatch):
    Path("ours/deep").mkdir(parents=True)
    Path("ours/deep/ranker_trains.py").write_text("CASE = ...")
    ours = Path("ours").resolve()
    Path("pyproject.toml").write_text(
        "[tool.ampsuite]\n"
        "cases = ['ours']\nreleases = ['2.4']\ncards = ['t4']\nrequirements = ['models']"
    )
    monkeypatch.chdir("ours/deep")
    assert command("matrix", "--case", "ranker-trains", "--sweep", "--no-report").status == 0
    cases, profiles = (run["words"] for run in machine.runs())
    assert {f"--cases={ours}", f"--sweep={','.join(MODES)}"} <= set(cases)
    assert "t4" in profiles and not any("--sweep" in word for word in profiles)
    assert recorded()["2.4.1", "cpu"].environment.packages == {"models": "1"}

    flags = "--torch 2.5.1 --gpu k80 --with extra --cases . --sweep=func --no-report"
    assert command("matrix", *flags.split()).status == 0
    assert {run["torch"] for run in machine.runs()[2:]} == {"2.5.1"}
    assert {f"--cases={ours / 'deep'}", "--sweep=func"} <= set(machine.runs()[2]["words"])
    assert recorded()["2.5.1", "k80"].environment.packages == {"extra": "1"}


@pytest.fixture
def interrupted(command, machine):
    """The words of a matrix that was cancelled during its second release."""
    Path("ours").mkdir()
    Path("pyproject.toml").touch()
    words = ["matrix", "--torch", "2.4.1,2.5.1", "--cases", "ours", "--no-report"]
    machine.plan({"2.5.1": "interrupt"})
    assert command(*words).status == 130
    assert not psutil.pid_exists(machine.runs()[-1]["pid"])
    assert not list(machine.home.glob("scratch/run-*"))
    machine.plan({})
    return words


def test_resuming_redoes_no_finished_cell_and_a_finished_matrix_runs_again(
    command, machine, interrupted
):
    Path("matrix.log").write_text("a file that no model is made of")
    ran = command(*interrupted, "--discard")
    assert (ran.status, "Peak disk" in ran.output) == (0, True)
    assert "finished before the interruption" in ran.errors
    assert [run["torch"] for run in machine.runs()[2:]] == ["2.5.1"]
    assert len(find_records(Path("reports"))) == 2
    command(*interrupted)
    assert len(machine.runs()) == 5


@pytest.mark.parametrize("change", ["--fresh", "--slow", "cases", "harness", "ours", "record"])
def test_a_cell_is_not_resumed_after_a_change(command, machine, interrupted, change):
    if change in ("cases", "harness", "ours"):
        Path(change).mkdir(exist_ok=True)
        Path(change, "new.py").touch()
    elif change == "record":
        find_records(Path("reports"))[0].write_text("{")
    else:
        interrupted.append(change)
    assert command(*interrupted).status == 0
    assert [run["torch"] for run in machine.runs()[2:]] == ["2.4.1", "2.5.1"]


@pytest.mark.parametrize("file", ["src/models/net.py", "configs/net.yaml", "linked/net.py"])
def test_a_cell_is_not_resumed_after_a_change_in_the_project(
    command, machine, tmp_path_factory, request, file
):
    Path("linked").symlink_to(tmp_path_factory.mktemp("elsewhere"))
    Path("linked/circle").symlink_to(Path.cwd())
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("width = 8")
    words = request.getfixturevalue("interrupted")
    Path(file).write_text("width = 16")
    assert command(*words).status == 0
    assert [run["torch"] for run in machine.runs()[2:]] == ["2.4.1", "2.5.1"]


def test_interpreters_with_the_same_torch_stay_apart(command, own_environment):
    for name in ("prod", "dev"):
        own_environment(f"{name}/.venv", "torch==2.4.1")
    words = ("--python", "prod/.venv", "--python", "dev/.venv/bin/python", "--torch", "2.4.1")
    assert command("matrix", *words, "--no-report").status == 0
    history = History(map(read_record, find_records(Path("reports/runs"))))
    assert {timeline.label for timeline in history.timelines()} == {
        "2.4.1",
        "prod/.venv",
        "dev/.venv",
    }


def test_paths_run_alone(command, machine):
    for name in ("ours", "more", "eager"):
        Path(name).mkdir()
        Path(name, f"{name}_trains.py").write_text("CASE = ...")
    Path("pyproject.toml").write_text("tool.ampsuite.cases = ['ours']")
    words = ("more/more_trains.py", "--sweep", "eager", "eager", "--case", "more-trains")
    assert command("matrix", "--torch", "2.4.1", "--no-report", *words).status == 0
    (words,) = (run["words"] for run in machine.runs())
    paths = [str(Path(each).absolute()) for each in ("more/more_trains.py", "eager")]
    assert {*paths, "--sweep=eager"} <= set(words)
    assert not any("ours" in Path(word).parts for word in words)


def test_the_projects_dependencies_are_installed_and_torch_stays(command):
    project = """
        project.dependencies = ["torch==2.5.1", "ampsuite", "models", "extra>9", "Own_Lib"]
        tool.uv.sources.own-lib.path = "../own"
    """
    Path("pyproject.toml").write_text(project)
    ran = command("matrix", "--torch", "2.4.1", "--with", "extra", "--no-report")
    assert (ran.status, "own-lib is in [tool.uv.sources]" in ran.errors) == (0, True)
    assert recorded()["2.4.1", "cpu"].environment.packages == {"models": "1", "extra": "1"}
    Path("pyproject.toml").write_text(f"{project}tool.ampsuite.dependencies = false")
    assert command("matrix", "--torch", "2.5.1", "--no-report").status == 0
    assert recorded()["2.5.1", "cpu"].environment.packages == {}


def test_a_link_to_nothing_is_refused_among_cases_and_harmless_elsewhere(command):
    Path("ours").mkdir()
    Path("old.py").symlink_to("gone.py")
    Path("ours/.#editors_lock.py").symlink_to("gone.py")
    assert command("matrix", "--torch", "2.4.1", "--cases", "ours", "--no-report").status == 0
    Path("ours/ranker.py").symlink_to("gone.py")
    for words in (["--cases", "ours"], ["ours"], ["ours/ranker.py"]):
        ran = command("matrix", "--torch", "2.4.1", *words)
        assert (ran.status, "ranker.py is a link to gone.py" in ran.errors) == (2, True)


def test_junitxml_spares_a_script_and_leaves_no_earlier_answer(command):
    Path("mine.py").write_text("print(1)")
    assert command("matrix", "--torch", "2.4.1", "--junitxml", "mine.py").status == 2
    assert Path("mine.py").read_text() == "print(1)"
    Path("last.xml").write_text("<testsuites/>")
    Path("pyproject.toml").write_text("tool.ampsuite.relases = []")
    assert command("matrix", "--junitxml", "last.xml").status == 2
    assert not Path("last.xml").exists()


def test_free_disk_is_checked_first(command, machine, monkeypatch):
    monkeypatch.setattr(disk, "free_bytes", lambda folder: 30 * disk.GB)
    ran = command("matrix", "--torch", "all")
    assert (ran.status, "--discard needs less" in ran.errors) == (2, True)
    assert not (machine.home / "envs").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "name what to run on"),
        ("--torch two", "not a torch release"),
        ("--torch ,", "no torch release is named"),
        ("--torch 1.9.0", "older than 1.13"),
        ("--torch 2.4.1 --gpu a1000", "unknown GPU profile"),
        ("--torch 2.4.1 --device tpu", "unknown device"),
        ("--torch 2.4.1 --case fused-adm", "did you mean fused-adam"),
        ("--torch 2.4.1 --cases nowhere", "no such folder of cases"),
        ("--torch 2.4.1 nowhere", "no such file or folder of cases"),
        ("--torch 2.4.1 runs.log", "holds no case"),
        ("--torch 2.4.1 --reference nowhere", "no interpreter"),
        ("--torch 2.4.1 --reference 2.5.1 --no-throughput", "does not go with"),
        ("--torch 2.4.1 --sweep=fast", "no mode 'fast'"),
        ("--torch 2.4.1 --sweep --swep", "no such option: --swep"),
        ("--torch 2.4.1 -r nothing.txt", "No such file"),
        ("--torch 2.4.1 --with ./gone", "neither a requirement nor a path"),
        ("--torch 2.4.1 --slurm", "needs Slurm's `sbatch`"),
        ("--torch 2.4.1 --slurm --discard", "cannot --discard"),
        ("--torch 2.4.1 --sbatch qos=low", "goes with --slurm"),
        ("--torch 2.4.1 --junitxml .", "cannot write ."),
        ("--torch 2.4.1 --out runs.log", "cannot write into runs.log"),
        ("--torch 2.4.1 --envs runs.log", "cannot keep environments"),
    ],
)
def test_bad_input_is_refused_before_any_install(command, words, cause):
    ran = command("matrix", *words.split())
    assert ran.status == 2
    assert cause in ran.errors
    assert len(ran.errors.splitlines()) == 1
