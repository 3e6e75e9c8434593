"""A team's own cases, in a project of their own."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from ampsuite.cli import build_app
from ampsuite.runner.execute import execute
from ampsuite.runner.loading import trials

RANKER = """
import torch
def ranker():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
"""
CASE = """
    from ranking.models import ranker
    def batch():
        return {"x": torch.randn(int(open("rows.txt").read()), 8)}
    def loss(model, batch):
        return (model(batch["x"]).float() - batch["x"][:, :1]).square().mean()
    CASE = model_case(ranker, batch, loss, optimizer=lambda p: torch.optim.Adam(p, lr=0.01))
"""
IDS = [f"ranker-trains[{name}]" for name in ("trains-fp16", "trains-bf16", "resumes")]


@pytest.fixture
def team(project, monkeypatch):
    project.add("ranker_trains", CASE, "ampcases/ours")
    (project.folder / "ranking").mkdir()
    (project.folder / "ranking" / "models.py").write_text(RANKER)
    (project.folder / "rows.txt").write_text("24")
    (project.folder / "pyproject.toml").write_text('[tool.ampsuite]\ncases = ["ampcases"]')
    monkeypatch.setenv("AMPSUITE_CASES", str(project.folder / "ampcases"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.chdir(project.folder / "ranking")
    return project


def command(*arguments):
    return CliRunner().invoke(build_app(), arguments, catch_exceptions=False)


def test_the_settings_add_them_to_the_built_in_cases_with_their_throughput(team):
    status, output = team.run("-n0", "--no-report", "--device=cpu", "-k", "ranker or double-step")
    assert status == 0, output
    assert team.verdicts() == {
        "double-step[shared-optimizer]": "reproduced",
        **dict.fromkeys(IDS, "absent"),
    }
    (record,) = team.records()
    assert record["cases"]["ranker-trains"]["folder"] == "ampcases"
    figures = [(each["precision"], each["batch"]) for each in record["throughput"]]
    assert figures == [("fp32", 24), ("fp16", 24), ("bf16", 24)]


def test_bare_pytest_takes_the_flag_in_the_teams_own_project(team):
    flags = ["--cases", "ampcases", "--case", IDS[0], "--no-throughput", "--no-report"]
    entry = ["-p", "no:ampsuite", "-p", "ampsuite.runner.entry"]  # once, installed or not
    status, output = team.run(*flags, command=("pytest", *entry))
    assert status == 0, output
    assert team.verdicts() == {IDS[0]: "absent"}


@pytest.mark.parametrize(
    ("fault", "red"),
    [
        ("torch.amp.GradScaler.load_state_dict", IDS[2:]),
        ("torch.optim.Adam.load_state_dict", IDS[2:]),
        ("torch.optim.Adam.step", IDS),
    ],
)
def test_a_model_case_goes_red(team, monkeypatch, fault, red):
    monkeypatch.setattr(fault, lambda *_: None)
    found = trials(team.folder / "ampcases/ours/ranker_trains.py")
    assert [trial.id for trial in found if not execute(trial, "cpu").ok] == red


def test_list_shows_them_and_names_one_that_is_broken(team):
    team.add("broken", "CASE = case(oops)", "ampcases")
    listed = command("list", "--json")
    assert json.loads(listed.stdout)[-1]["ids"] == IDS
    assert (listed.exit_code, "broken.py cannot be imported" in listed.stderr) == (2, True)


def test_repro_gives_a_script_that_runs_from_the_projects_root(team, tmp_path_factory):
    script = tmp_path_factory.mktemp("elsewhere") / "snippet.py"
    script.write_text(command("repro", "ranker-trains", "--cases", "../ampcases").stdout)
    done = subprocess.run([sys.executable, script], cwd=team.folder, capture_output=True, text=True)
    assert done.stdout.count("applied") == 12, done.stderr
