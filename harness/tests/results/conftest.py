import itertools
import re
import shutil
import sys
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ampsuite import cli
from ampsuite.common.paired_timing import Interval, judge
from ampsuite.matrix import nightly
from ampsuite.results.records.schema import (
    OK_VERDICTS,
    Comparison,
    Environment,
    Gpu,
    Ratio,
    Record,
    Result,
)
from ampsuite.results.records.write import write_record
from ampsuite.results.site.build import build_report


@pytest.fixture(autouse=True)
def in_an_empty_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").touch()


@pytest.fixture
def record():
    """Builds a record, later than the last, from verdicts or from a result's fields."""
    hours = itertools.count()

    def build(results, torch="2.4.1+cu121", device="cpu", channel=None, gpu=None, **fields):
        built = []
        for name, given in results.items():
            own = {"verdict": given} if isinstance(given, str) else given
            case = name.partition("[")[0]
            built.append(
                Result(name, case, ok=own["verdict"] in OK_VERDICTS, evidence="cpu", **own)
            )
        start = datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(hours=next(hours))
        where = Environment(
            torch,
            "cuda" if gpu else device,
            gpu=Gpu(gpu) if gpu else None,
            channel=channel,
            runner=fields.pop("runner", None),
            **fields.pop("machine", {}),
        )
        return Record(where, built, **{"started": start.isoformat(), **fields})

    return build


@pytest.fixture
def timing(record):
    """Builds the record of a paired timing, from each workload's ratio. None: it crashed."""

    def build(base, new, ratios, reach=1.02, **fields):
        built = []
        for name, ratio in ratios.items():
            values = ratio and (ratio, ratio / reach, ratio * reach)
            verdict = judge(Interval(*values), 0.05) if ratio else "error"
            built.append(Ratio(name, verdict, *values or (), message="" if ratio else "it crashed"))
        run = record({}, new, **fields)
        paired = Comparison(replace(run.environment, torch=base, channel=None), built, 0.95, 0.05)
        return replace(run, comparison=paired)

    return build


@pytest.fixture
def save():
    def write(folder, *records):
        return [write_record(record, Path(folder)) for record in records]

    return write


@pytest.fixture
def compare(monkeypatch, capsys):
    """The exit status, the output and the errors of `ampsuite compare`."""

    def run(words=""):
        monkeypatch.setattr(sys, "argv", ["ampsuite", "compare", *words.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return (ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def night(monkeypatch, save):
    """Publishes a night, given each planned job's records. Text stands for a damaged file."""

    def publish(number, jobs, options=""):
        monkeypatch.setattr(nightly, "jobs", lambda *_: [{"name": name} for name in jobs])
        shutil.rmtree("tonight", ignore_errors=True)
        for name, reported in jobs.items():
            folder = Path(f"tonight/records-{name}")
            folder.mkdir(parents=True)
            if isinstance(reported, str):
                (folder / "damaged.json").write_text(reported)
            else:
                save(folder, *reported)
        words = f"publish --tonight tonight --history history --site site --night {number}"
        arguments = [*words.split(), *options.split()]
        return CliRunner().invoke(nightly.app, arguments, catch_exceptions=False)

    return publish


@pytest.fixture
def front_page():
    """Whether the headline is green, and the page's text; of a new report if given folders."""

    def read(*folders):
        if folders:
            build_report(list(map(Path, folders)), Path("site"))
        page = Path("site/index.html").read_text(encoding="utf-8")
        headline = re.search(r"<h1>.*?</h1>", page, re.DOTALL)[0]
        return 'class="bad"' not in headline, " ".join(re.sub(r"<[^>]*>", " ", page).split())

    return read
