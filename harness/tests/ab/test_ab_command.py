import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ampsuite.cli import build_app
from ampsuite.common.paths import child_environment
from ampsuite.errors import UserError
from ampsuite.matrix.ab import compare
from ampsuite.matrix.ab.compare import CaseChoice, Survey, step_workloads
from ampsuite.matrix.ab.experiment import Process, Side, TimingPlan
from ampsuite.results.records.read import read_record
from ampsuite.results.records.schema import Environment, Ratio


@pytest.fixture
def ab(tmp_path, monkeypatch):
    """The command on this interpreter, without the seconds that asking it for its torch takes."""
    known = ["vit", "adam/fused"]
    monkeypatch.setattr(
        compare, "survey", lambda side, *_, **__: Survey(Environment(side.name, "cpu"), known)
    )
    monkeypatch.setenv("SIDE", "either")

    def invoke(*options):
        fixed = ["--base", sys.executable, "--new", sys.executable, "--out", str(tmp_path / "out")]
        return CliRunner().invoke(build_app(), ["ab", *fixed, "--device", "cpu", *options])

    return invoke


def test_a_comparison_is_printed_recorded_and_reported(ab, step_file, tmp_path):
    file = step_file("def step(): spend(0.25)", "[bold]mine.py")
    result = ab("--step", file, "--threads", "2")
    assert result.exit_code == 0
    assert "[bold]mine.py:step 250 250 1.000" in " ".join(result.output.split())
    (path,) = (tmp_path / "out/runs").iterdir()
    record = read_record(path)
    assert (record.comparison.base.torch, record.environment.torch) == ("base", "new")
    assert [row.verdict for row in record.comparison.ratios] == ["same"]
    assert str(tmp_path) not in path.read_text()
    assert any("mine.py:step" in page.read_text() for page in (tmp_path / "out").rglob("*.html"))


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [
        (["same", "faster", "inconclusive", "untimed"], 0),
        (["slower", "error"], 1),
        (["same", "error"], 2),
        (["untimed"], 2),
    ],
)
def test_only_a_slowdown_exits_1(ab, monkeypatch, verdicts, status):
    def row(verdict):
        if verdict in ("error", "untimed"):
            return Ratio("vit", verdict.replace("untimed", "inconclusive"), message="why")
        return Ratio("vit", verdict, 1.0, 0.9, 1.1, [1.0], [1.0])

    monkeypatch.setattr(compare, "time_workloads", lambda *_: list(map(row, verdicts)))
    result = ab("--no-report")
    assert result.exit_code == status and "Record: " in result.output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--step", "absent.py"], "no such file"),
        (["--step", sys.executable], "not a Python file"),
        (["--workload", "gan"], "choose from vit, adam/fused"),
        (["--precision", "fp8"], "unknown precision"),
        (["--step", __file__, "--precision", "bf16"], "sets its own"),
        (["--margin", "nan"], "percentage"),
        (["--device", "tpu"], "unknown device"),
        (["--new", "no/such/python"], "no interpreter"),
        (["--out", __file__], "cannot write"),
    ],
)
def test_bad_input_is_named(ab, options, cause):
    error = ab(*options).exception
    assert isinstance(error, UserError) and cause in str(error)


def test_names(tmp_path):
    chosen = CaseChoice([], ["adam", "adam/b"], ["bf16"]).among(["vit", "adam/a", "adam/b"])
    assert [each.name for each in chosen] == ["adam/a bf16", "adam/b bf16"]
    files = [tmp_path / folder / "step.py" for folder in ("old", "new")]
    for file in files:
        file.parent.mkdir()
        file.touch()
    names = [each.name for each in step_workloads([*map(str, files), f"{files[0]}:step"])]
    assert names == ["old/step.py:step", "new/step.py:step"]


def test_a_worker_describes_its_torch_and_trains_a_thread():
    side = Side("base", Path(sys.executable), child_environment())
    with Process(side, TimingPlan()) as process:
        assert process.call("describe_environment").torch.startswith(version("torch"))
        names = process.call("list_cases")
        assert len({name.partition("/")[0] for name in names}) == 5
        assert process.call("load_case", "resume-from-checkpoint", "fp32").batch > 0
        assert process.call("time_block", 0, 2, 0) > 0
