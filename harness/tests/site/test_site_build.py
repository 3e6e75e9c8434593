import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ampsuite
from ampsuite.errors import UserError
from ampsuite.results.records.read import MAX_BYTES
from ampsuite.results.records.write import write_record
from ampsuite.results.site import pages
from ampsuite.results.site.build import build_report

BARE = {
    "schema": 1,
    "environment": {"torch": "2.14.1+cu130", "device": "cpu"},
    "results": [{"id": "é[a]", "case": "é", "verdict": "absent", "ok": True, "evidence": "cpu"}],
    "throughput": [{"case": "é", "precision": "fp16", "samples_per_s": 412.0}],
}


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def good(tmp_path):
    (tmp_path / "good.json").write_text(json.dumps(BARE))
    return tmp_path / "good.json"


def test_bad_files_are_named_the_good_one_is_reported_and_torch_is_not_imported(tmp_path, good):
    (tmp_path / "cut.json").write_text(good.read_text()[:50])
    (tmp_path / "foreign.json").write_text("[1]")
    (tmp_path / "newer.json").write_text(json.dumps(BARE | {"schema": 99}))
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    done = subprocess.run(
        [sys.executable, "-Ximporttime", "-m", "ampsuite", "report", tmp_path, "--out", "site"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(ampsuite.__file__).parent.parent)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    runs = (tmp_path / "site" / "runs.html").read_text(encoding="utf-8")
    for line in (
        "cut.json: trunc",
        "foreign.json: not an",
        "newer.json: schema 99",
        "huge.json: l",
    ):
        assert line in done.stderr
        assert line in runs
    assert "2.14.1" in runs
    assert str(tmp_path) not in runs
    assert "torch" not in [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]


def test_a_record_saved_again_reads_the_same_and_counts_once(tmp_path, good):
    text = json.dumps(BARE, indent=2, sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    copies = [tmp_path / f"{encoding}.json" for encoding in ("utf-16", "utf-8-sig")]
    for copy in copies:
        copy.write_bytes(text.encode(copy.stem))
    build_report([good], tmp_path / "once")
    assert build_report([*copies, good, good], tmp_path / "many") == []
    assert contents(tmp_path / "many") == contents(tmp_path / "once")


@pytest.mark.parametrize("stage", ["reading", "rendering", "swapping"])
def test_a_failed_build_leaves_the_last_report_whole(tmp_path, good, make, monkeypatch, stage):
    site = tmp_path / "site"
    build_report([good], site)
    before = contents(site)
    other = write_record(make.run("2.4.1", make.result("b")), tmp_path)
    replace = Path.replace

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    def full_at_the_front_page(path, target):
        return full_disk() if path.name == "index.html" else replace(path, target)

    if stage == "reading":
        other.write_text("{")
    elif stage == "rendering":
        monkeypatch.setattr(pages, "build_grids", full_disk)
    else:
        monkeypatch.setattr(Path, "replace", full_at_the_front_page)
    with pytest.raises(UserError, match="truncated" if stage == "reading" else "No space"):
        build_report([other], site)
    assert contents(site) == before


def test_a_build_removes_its_own_stale_pages_and_nothing_else(tmp_path, make):
    first, second = (write_record(make.run("2.4.1", make.result(n)), tmp_path) for n in "ab")
    build_report([first], tmp_path)
    mine = {
        "cases/copy.html": (tmp_path / "cases/a.html").read_bytes(),
        "assets/logo.css": b"mine",
        "notes.txt": b"mine",
    }
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    build_report([second], tmp_path)
    assert sorted(page.name for page in (tmp_path / "cases").iterdir()) == ["b.html", "copy.html"]
    assert {name: (tmp_path / name).read_bytes() for name in mine} == mine
    assert first.exists()


def test_someone_elses_page_is_not_overwritten(tmp_path, good):
    (tmp_path / "index.html").write_text("my home page")
    with pytest.raises(UserError, match=r"index\.html: not made by ampsuite"):
        build_report([good], tmp_path)
    assert (tmp_path / "index.html").read_text() == "my home page"
    assert not (tmp_path / "causes.html").exists()


def test_a_missing_input_and_a_file_as_the_output_are_refused(tmp_path, good):
    with pytest.raises(UserError, match="no such file"):
        build_report([tmp_path / "absent"], tmp_path / "site")
    assert not (tmp_path / "site").exists()
    with pytest.raises(UserError, match="not a folder"):
        build_report([good], good)


def test_runs_that_build_at_once_all_end_up_in_the_report(tmp_path, make):
    def run_and_report(minor):
        write_record(make.run(f"2.{minor}.0", make.result("a")), tmp_path)
        return build_report([tmp_path / "runs"], tmp_path)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_and_report, range(4))) == [[]] * 4
    assert "from 4 records" in (tmp_path / "index.html").read_text(encoding="utf-8")


def test_a_case_that_has_gone_keeps_its_address(tmp_path, make):
    runs = [make.run("2.4.1", make.result(name), day=day) for day, name in enumerate("abbb", 1)]
    page = (make.site(tmp_path, *runs) / "cases/a.html").read_text(encoding="utf-8")
    assert "No current run includes this case. It last ran on 2026-03-01" in page


@pytest.mark.parametrize("verdicts", [[], ["unsupported"]])
def test_a_run_of_nothing_is_not_good_news(tmp_path, make, verdicts):
    site = make.site(tmp_path, make.run("2.4.1", *(make.result("a", each) for each in verdicts)))
    assert 'class="bad">no case ran' in (site / "index.html").read_text(encoding="utf-8")
