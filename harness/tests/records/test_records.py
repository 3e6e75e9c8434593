import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

from ampsuite import __version__
from ampsuite.errors import UserError
from ampsuite.results.records.read import read_record, read_records
from ampsuite.results.records.schema import Curve, Environment, Raised, Record, Result
from ampsuite.results.records.write import redact, write_record

RESULT = Result("a[b]", "a", "absent", True, "cpu", "naïve", curves={"fixed": Curve([1.0, None])})
RECORD = Record(Environment("2.4.1+cu121", "cpu"), [RESULT], ampsuite=__version__)
RECORDED = Path(__file__).parents[3] / "reports" / "recorded"


def test_a_record_comes_back_as_it_was_written(tmp_path):
    assert read_record(write_record(RECORD, tmp_path)) == RECORD


def test_the_keys_of_the_contract_are_always_written(tmp_path):
    bare = dataclasses.replace(RECORD, results=[Result("a", "a", "absent", True, "cpu")])
    data = json.loads(write_record(bare, tmp_path).read_text())
    assert data.keys() >= {"schema", "environment", "results", "throughput"}
    assert data["results"][0].keys() == {"id", "case", "verdict", "ok", "evidence", "message"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_record_saved_again_reads_the_same_and_counts_once(tmp_path, encoding):
    path = write_record(RECORD, tmp_path)
    again = tmp_path / "again.json"
    again.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_record(again) == RECORD
    assert list(read_records([tmp_path], pytest.fail)) == [RECORD]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b'{"schema": 1, "envir', "truncated"),
        (b"<html>", "not JSON"),
        (b"\x89PNG\xff\xfe\xfd", "not UTF-8"),
        (b"[1]", "not an ampsuite record"),
        (b'{"schema": 2}', "newer"),
        (b'{"schema": 1, "results": []}', "'environment' is missing"),
        (b'{"schema": 1, "results": [{"verdict": "fine"}]}', "results: verdict: expected one of"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(UserError, match=f"bad.json.*{cause}"):
        read_record(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("text", "published"),
    [
        ('File "/home/ann/env/torch/x.py", line 3', 'File "x.py", line 3'),
        (r"cannot open C:\Users\ann\x.pt", "cannot open x.pt"),
        ("file:///srv/wheels/torch.whl", "file:torch.whl"),
        ("https://ann:token@example.org/simple/", "https://example.org/simple/"),
        ("3/4 of a/b", "3/4 of a/b"),
    ],
)
def test_messages_lose_folders_and_credentials(text, published):
    assert redact(text) == published


@pytest.mark.parametrize(
    ("user", "host", "text", "published"),
    [
        ("ann", "bob.lab.org", "ann on bob, bob.lab.org", "<user> on <host>, <host>"),
        ("ann", "bob", "\x1b[31mann\x1b[0m cannot", "<user> cannot"),
        ("root", "gpu", "root@gpu: the root module", "<user>@<host>: the root module"),
    ],
)
def test_no_free_text_keeps_a_name_or_a_colour(tmp_path, monkeypatch, user, host, text, published):
    def result(text):
        free = {"notes": {"n": text}, "facts": {"f": text}, "expected": text, "symptom": text}
        return Result("ann", "ann", "error", False, "cpu", text, raised=Raised("E", text), **free)

    monkeypatch.setattr("getpass.getuser", lambda: user)
    monkeypatch.setattr("socket.gethostname", lambda: host)
    path = write_record(dataclasses.replace(RECORD, results=[result(text)]), tmp_path)
    assert read_record(path).results == [result(published)]


def test_every_committed_record_opens():
    assert list(read_records([RECORDED], pytest.fail))


def test_help_and_the_reading_side_import_no_torch():
    code = (
        "import sys, ampsuite.cli, ampsuite.results.site, ampsuite.results.gate, ampsuite.matrix;"
        "import ampsuite.runner.plugin; ampsuite.cli.build_app(); sys.exit('torch' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=RECORDED.parents[1] / "harness").returncode
        == 0
    )
