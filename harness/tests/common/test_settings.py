from pathlib import Path

import pytest

from ampsuite.common.settings import Settings, case_folders, load_settings
from ampsuite.errors import UserError

WHOLE = """
[tool.ampsuite]
cases = "prüfungen"
releases = ["2.4.1", "latest"]
cards = ["a100"]
requirements = "needs/train.txt"
accept = "accepted.toml"

[tool.ampsuite.slurm]
queue-minutes = 0.5
cards.A100 = { partition = "gpu", cpus_per_task = 4 }
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_go_by_the_nearest_file(tmp_path, encoding):
    project = tmp_path / "project"
    (project / "deep").mkdir(parents=True)
    (tmp_path / "pyproject.toml").write_text("[tool.ampsuite]\nnot-this = 1")
    (project / "pyproject.toml").write_text(WHOLE, encoding=encoding, newline="\r\n")
    settings = load_settings(project / "deep")
    assert settings.cases == (project / "prüfungen",)
    assert (settings.releases, settings.cards) == (("2.4.1", "latest"), ("a100",))
    assert settings.requirements == project / "needs/train.txt"
    assert settings.accept == project / "accepted.toml"
    assert settings.slurm.queue_minutes == 0.5
    assert settings.slurm.cards == {"a100": {"partition": "gpu", "cpus-per-task": 4}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("relases = []", "unknown key 'relases' in [tool.ampsuite]; did you mean releases?"),
        ("slurm.colour = 1", "unknown key 'colour' in [tool.ampsuite.slurm]; use minutes"),
        ("releases = [2.10]", "tool.ampsuite.releases takes a list of texts"),
        ("accept = ['a']", "tool.ampsuite.accept takes a path"),
        ("slurm = true", "tool.ampsuite.slurm must be a table"),
        ("slurm.retries = -1", "whole number"),
        ("slurm.queue-minutes = nan", "above 0"),
        ('slurm.options.qos = "a\\nb"', "one line"),
        ("cases = [", "Invalid value"),
        ("#" * 2**20, "over the limit of 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, cause):
    (tmp_path / "pyproject.toml").write_text(f"[tool.ampsuite]\n{text}")
    with pytest.raises(UserError) as raised:
        load_settings(tmp_path)
    assert cause in str(raised.value)
    assert str(raised.value).startswith(str(tmp_path / "pyproject.toml"))


def test_flags_win_and_a_missing_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = Settings(cases=(tmp_path / "gone",))
    assert case_folders([Path(), tmp_path], settings) == (tmp_path,)
    with pytest.raises(UserError, match="gone: no such folder"):
        case_folders(None, settings)
