"""What the user docs of a release showed keeps working, and what it stored keeps opening.

Each folder here is named after a release's commit, and holds files that this release wrote.
`a81c3d3` is a user's project: its settings, its cases, a record of them before and after they
broke, and the accepted changes for that. Its `surface.json` lists the documented names with their
parameters, the flags, and the ids of results and causes.
"""

import dataclasses
import gzip
import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from ampsuite.causes import CAUSES
from ampsuite.cli import build_app
from ampsuite.common.settings import load_settings
from ampsuite.results.baselines.known_findings import baselines, write_baseline
from ampsuite.results.records.read import read_record
from ampsuite.results.records.upgrade import REWORDED
from ampsuite.results.records.write import write_record
from ampsuite.runner import plugin
from ampsuite.runner.execute import execute
from ampsuite.runner.loading import all_trials, trials

HERE = Path(__file__).parent
PROJECT = HERE / "a81c3d3"
SURFACE = json.loads((PROJECT / "surface.json").read_bytes())
RECORDS = sorted(HERE.glob("**/2026*.json"))


def ampsuite(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)


def flags():
    commands = typer.main.get_command(build_app()).commands
    found = [
        f"{name} {flag}"
        for name, command in commands.items()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    ]
    parser = pytest.Parser(_ispytest=True)
    plugin.pytest_addoption(parser)
    ours = parser.getgroup("ampsuite").options
    return [*commands, *found, *(f"pytest {name}" for each in ours for name in each.names())]


@pytest.mark.parametrize(
    ("kind", "today"),
    [("flags", flags), ("results", lambda: [t.id for t in all_trials()]), ("causes", CAUSES.keys)],
)
def test_no_flag_or_id_is_gone(kind, today):
    assert sorted(set(SURFACE[kind]) - set(today())) == []


def check_calls(function, parameters):
    """Raises unless the function takes the shortest and the longest call that these allowed.

    `*` marks a keyword-only parameter, `=` an optional one, and `_` one that has no promised name.
    """
    signature = inspect.signature(function)
    for given in (parameters, [each for each in parameters if each[-1] != "="]):
        positional = [each.rstrip("=") for each in given if each[0] != "*"]
        keywords = [each.strip("*=") for each in given if each[0] == "*"]
        bound = signature.bind(*positional, **dict.fromkeys(keywords))
        for name in positional:
            if name != "_" and name not in bound.arguments:
                raise TypeError(f"{name} was renamed")


@pytest.mark.parametrize("now", [lambda b, c=0: 0, lambda a, b: 0, lambda a, *, b=0: 0])
def test_the_rule_for_parameters_can_fail(now):
    check_calls(lambda a, b=0, c=0: 0, ["a", "b="])
    with pytest.raises(TypeError):
        check_calls(now, ["a", "b="])


@pytest.mark.parametrize(("name", "parameters"), SURFACE["names"].items())
def test_a_documented_name_takes_the_calls_that_it_took(name, parameters):
    value = pkgutil.resolve_name(name)
    if parameters:
        check_calls(value, parameters.split())


def verdicts(name):
    return [execute(trial, "cpu") for trial in trials(PROJECT / "ampcases" / name)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("scaled_twice.py", ["reproduced"]),
        ("logits_are_fp32.py", ["absent"]),
        ("head_trains.py", ["absent"] * 3),
    ],
)
def test_a_case_written_from_the_manual_still_runs(name, expected):
    assert [result.verdict for result in verdicts(name)] == expected


def lost(stored, again, path=""):
    """What the stored JSON has and the other lacks. The reader may add keys, and reword texts."""
    if isinstance(stored, dict) and isinstance(again, dict):
        for key, value in stored.items():
            yield from lost(value, again.get(reworded(key)), f"{path}.{key}")
    elif isinstance(stored, list) and isinstance(again, list) and len(stored) == len(again):
        for value, now in zip(stored, again, strict=True):
            yield from lost(value, now, path)
    elif again not in (stored, reworded(stored)):
        yield path, stored, again


def reworded(value):
    for old, new in REWORDED.items() if isinstance(value, str) else ():
        value = value.replace(old, new)
    return value


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.stem)
def test_a_stored_record_opens_whole(path, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.ampsuite]\npublish-source = true\n")
    monkeypatch.chdir(tmp_path)
    stored = json.loads(path.read_bytes())
    again = json.loads(write_record(read_record(path), tmp_path).read_bytes())
    assert list(lost(stored | {"ampsuite": again["ampsuite"]}, again)) == []


def test_stored_records_make_a_report(tmp_path):
    assert (len(RECORDS), ampsuite("report", *RECORDS, "--out", tmp_path).exit_code) == (5, 0)
    assert "2.4.1" in (tmp_path / "index.html").read_text(encoding="utf-8")


def test_stored_settings_are_read_whole():
    settings = load_settings(PROJECT)
    assert (settings.cases, settings.accept) == ((PROJECT / "ampcases",), PROJECT / "accepted.json")
    assert (settings.releases, settings.cards) == (("2.4.1", "2.16.0"), ("a100", "h100"))
    assert settings.requirements == ("timm", "transformers>=4.44")
    assert dataclasses.astuple(settings.slurm) == (
        *(90, 120, 1, {"account": "ml", "cpus-per-task": 8, "mem": "32G"}),
        {
            "a100": {"partition": "gpu", "gres": "gpu:a100:1"},
            "h100": {"partition": "hopper", "gpus-per-node": 1, "qos": "short"},
        },
    )


@pytest.mark.parametrize("rerun", [False, True], ids=["as-stored", "run-again-today"])
def test_stored_accepted_changes_accept_the_same_failures(tmp_path, monkeypatch, rerun):
    project = shutil.copytree(PROJECT, tmp_path / "project")
    monkeypatch.chdir(project)
    if rerun:
        monkeypatch.setenv("BROKEN", "1")
        (stored,) = (project / "new").iterdir()
        record = read_record(stored)
        others = [each for each in record.results if each.case != "head-trains"]
        results = [*others, *verdicts("head_trains.py")]
        stored.unlink()
        write_record(dataclasses.replace(record, results=results), project / "new")
    assert ampsuite("compare", "old", "new").exit_code == 0
    (project / "accepted.json").write_text('{"version": 1, "accepted": []}')
    assert ampsuite("compare", "old", "new").exit_code == 1


def test_a_stored_baseline_opens_whole(tmp_path):
    stored = gzip.decompress((PROJECT / "cpu-avx2.json.gz").read_bytes())
    (tmp_path / "cpu-avx2.json").write_bytes(stored)
    again = write_baseline(baselines(tmp_path)["cpu-avx2"], "cpu-avx2", tmp_path / "again")
    assert list(lost(json.loads(stored), json.loads(again.read_bytes()))) == []
