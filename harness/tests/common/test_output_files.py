"""A command neither replaces a user's file nor leaves an earlier run's output."""

import json
import os
import sys
from pathlib import Path

import pytest

from ampsuite.cli import main
from ampsuite.cli.output_files import HTML, JSON, JUNIT, claim_output, claim_outputs, write_output
from ampsuite.diagnose.doctor.diagnosis import Diagnosis
from ampsuite.errors import UserError

DIAGNOSIS = json.dumps(Diagnosis().to_json(), indent=2)
REPORT = "<?xml version='1.0' encoding='us-ascii'?>\n<testsuites></testsuites>"


@pytest.fixture(autouse=True)
def _in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("train.sh", b"python train.py", JUNIT),
        ("pom.xml", b"<?xml version='1.0'?><project/>", JUNIT),
        ("config.json", b'{"lr": 0.1}', JSON),
        ("record.json", b'{"schema":1,\n"environment":{}}', JSON),
        ("index.html", b"<!doctype html><title>Ours</title>", HTML),
        ("model.pt", b"PK\x03\x04\xff\xfe", JSON),
    ],
)
def test_a_file_of_another_kind_is_refused_even_through_a_link(name, content, kind):
    Path(name).write_bytes(content)
    Path("link").symlink_to(name)
    for path in (name, "link"):
        with pytest.raises(UserError, match=f"would overwrite {path}, which is not"):
            claim_output("--flag", Path(path), kind)
    assert Path(name).read_bytes() == content


@pytest.mark.parametrize("earlier", [DIAGNOSIS, ""])
def test_an_earlier_output_goes_at_once_and_a_link_to_it_stays(earlier):
    Path("out.json").write_text(earlier)
    Path("link").symlink_to("out.json")
    path = claim_output("--json", Path("link"), JSON)
    assert not Path("out.json").exists()
    write_output("--json", path, "new")
    assert Path("link").is_symlink() and Path("out.json").read_text() == "new"


def test_one_refusal_leaves_no_other_output_stale():
    Path("out.json").write_text(DIAGNOSIS)
    with pytest.raises(UserError, match="is a script"):
        claim_outputs(("--html", Path("mine.py"), HTML), ("--json", Path("out.json"), JSON))
    assert not Path("out.json").exists()
    with pytest.raises(UserError, match="name the same file"):
        claim_outputs(("--html", Path("out"), HTML), ("--json", Path("out").absolute(), JSON))


def test_a_log_behind_a_descriptor_is_added_to():
    with Path("log").open("a") as log:
        os.write(log.fileno(), b"before\n")
        write_output("--json", claim_output("--json", Path(f"/dev/fd/{log.fileno()}"), JSON), "{}")
    assert Path("log").read_text() == "before\n{}"


@pytest.mark.parametrize(
    ("words", "earlier"),
    [
        ("doctor --ignore no-such-cause --json out train.py", DIAGNOSIS),
        ("run --junit-xml out --cases missing", REPORT),
    ],
)
def test_a_refused_command_leaves_no_output_and_spares_other_files(monkeypatch, words, earlier):
    monkeypatch.setattr(sys, "argv", ["ampsuite", *words.split()])
    for content, stays in (("my notes", True), (earlier, False)):
        Path("out").write_text(content)
        with pytest.raises(SystemExit, match="2"):
            main()
        assert Path("out").exists() == stays
