"""The main table: its cells, its exports, its lines for a terminal and its pages."""

import csv
import io
import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from ampsuite.cli import build_app
from ampsuite.common.releases import RELEASES
from ampsuite.results.history.merge import History
from ampsuite.results.records.schema import (
    CaseText,
    Comparison,
    Environment,
    Gpu,
    Raised,
    Ratio,
    Throughput,
    environment_error,
)
from ampsuite.results.records.write import write_record
from ampsuite.results.table.model import Table
from ampsuite.results.table.terminal import table_lines

CASE = "meta-learning"
CONTRACT = ["case", "id", "torch", "hardware", "evidence", "precision", "verdict", "samples_per_s"]


def gpu(name, **fields):
    return {"device": "cuda", "gpu": Gpu(name, **fields)}


@pytest.fixture
def scenario(make):
    def run(torch, rate=100.0, verdict="reproduced", size="big", **fields):
        fails = {"cause": "graph-detached"}
        results = (
            make.result(f"{CASE}[control]", "absent", precision="fp16"),
            make.result(f"{CASE}[a]", verdict, raised=Raised("E"), precision="fp16", **fails),
            make.result(f"{CASE}[a-bf16]", symptom="no move", precision="bf16", **fails),
        )
        figures = [Throughput(CASE, "fp16", rate, CASE, size, 8)]
        return make.run(torch, *results, throughput=figures, **fields)

    return run


def paired(make, base, new, ratio):
    timed = Ratio(f"{CASE} fp16", "same", ratio, ratio * 0.99, ratio * 1.01)
    return make.run(new, comparison=Comparison(Environment(base, "cpu"), [timed], 0.95, 0.05))


def statuses(*records, case=CASE):
    table = Table(History(records))
    return [table.cell(case, p, table.columns[-1]).status.id for p in ("fp16", "bf16", "fp32")]


def test_a_cell_shows_the_most_serious_result_of_its_precision(make, scenario):
    assert statuses(scenario("2.4.1")) == ["reproduced", "silent", "not-run"]
    assert statuses(scenario("2.4.1", verdict="absent"))[0] == "absent"
    run = scenario("2.4.1")
    control = make.result(f"{CASE}[control]", "regressed", precision="fp16")
    assert statuses(replace(run, results=[*run.results[1:], control]))[0] == "regressed"


def test_what_did_not_run_never_reads_as_working(make, scenario):
    run = scenario("2.4.1")
    assert statuses(scenario("2.4.1", verdict="unsupported"))[0] == "unsupported"
    assert statuses(replace(run, results=run.results[:1]))[0] == "not-run"
    assert statuses(make.run("2.4.1", make.result(CASE, "error"))) == ["error"] * 3
    broken = environment_error(Environment("2.5.1", "cpu"), "no wheel")
    assert statuses(run, broken) == ["broken"] * 3
    profile = {"device": "k80", "gpu": Gpu("Tesla K80", "3.7", True, False)}
    assert statuses(scenario("2.4.1", on=profile)) == ["unusable"] * 3


def test_a_teams_cases_come_first_and_real_gpus_before_the_cpu(make, scenario):
    own = make.run(
        "2.4.1",
        make.result("ours[trains-bf16]", "absent"),
        make.result("ours[resumes]", "regressed"),
        cases={"ours": CaseText("Ours", "cases", folder="cases")},
        on=gpu("Tesla T4"),
    )
    profile = {"device": "a100", "gpu": Gpu("NVIDIA A100", emulated=True)}
    table = Table(History([scenario("2.4.1", on=profile), scenario("2.4.1"), own]))
    assert list(table.cases) == ["ours", CASE]
    assert list(table.by_hardware) == ["Tesla T4", "cpu", "a100 (emulated)"]
    assert statuses(own, case="ours") == ["regressed", "absent", "not-run"]
    assert table.cell(CASE, "fp16", table.columns[-1]).speed is None


def test_a_real_gpu_replaces_its_profile_for_the_releases_that_it_ran(scenario):
    profile = {"device": "h100", "gpu": Gpu("NVIDIA H100", emulated=True)}
    runs = [scenario(release, on=profile) for release in ("2.10.0", "2.11.0")]
    runs += [scenario("2.11.0", on=gpu("NVIDIA H100 80GB HBM3")), scenario("2.10.0", on=gpu("L4"))]
    assert [column.name for column in Table(History(runs)).columns] == [
        "2.10.0 on L4",
        "2.11.0 on NVIDIA H100 80GB HBM3",
        "2.10.0 on h100 (emulated)",
    ]


def test_releases_compare_by_their_pairs_and_not_by_their_own_runs(make, scenario):
    runs = [scenario("2.5.1", 10), scenario("2.6.0", 500), scenario("2.16.0", 100)]
    pairs = [paired(make, "2.16.0", "2.5.1", 0.5), paired(make, "2.16.0", "2.6.0", 1.0)]
    table = Table(History([*runs, *pairs]))
    cells = [table.cell(CASE, "fp16", column) for column in table.columns]
    assert [cell.speed.rate for cell in cells] == [200, 100, 100]
    assert [bool(cell.slower) for cell in cells] == [False, True, False]
    assert "2.00x SLOWER" in "\n".join(table_lines(table, table.columns))

    apart = Table(History(runs))
    assert [apart.cell(CASE, "fp16", c).speed.rate for c in apart.columns] == [10, 500, 100]
    assert "Not all were timed in pairs." in table_lines(apart, apart.columns)


def export(folder, kind):
    arguments = [
        "report",
        str(folder / "runs"),
        "--format",
        kind,
        "--out",
        str(folder / "site"),
    ]
    done = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
    assert not (folder / "site").exists()
    return done


def test_each_export_has_a_row_for_each_result_timing_and_broken_run(tmp_path, make, scenario):
    hostile = make.result("=cmd|' /C calc'!A0", "error", message="@SUM(1) [a](b) <b>")
    for record in (
        scenario("2.4.1"),
        make.run("2.5.1", hostile),
        replace(environment_error(Environment("2.6.0", "cpu"), "no wheel"), started="2026-03-01"),
    ):
        write_record(record, tmp_path)

    rows = json.loads(export(tmp_path, "json").stdout)
    assert [[row[key] for key in CONTRACT[2:]] for row in rows] == [
        ["2.4.1", "cpu", "cpu", "fp16", "absent", None],
        ["2.4.1", "cpu", "cpu", "fp16", "reproduced", None],
        ["2.4.1", "cpu", "cpu", "bf16", "reproduced", None],
        ["2.4.1", "cpu", "cpu", "fp16", None, 100],
        ["2.5.1", "cpu", "cpu", None, "error", None],
        ["2.6.0", "cpu", "cpu", None, "error", None],
    ]
    lines = list(csv.DictReader(io.StringIO(export(tmp_path, "csv").stdout)))
    assert list(lines[0])[:8] == CONTRACT
    assert [line["verdict"] for line in lines] == [row["verdict"] or "" for row in rows]
    assert (lines[4]["id"], lines[4]["reason"][:5]) == (f"'{hostile.id}", "'@SUM")
    markdown = export(tmp_path, "markdown").stdout.splitlines()
    assert {line.replace("\\|", "").count("|") for line in markdown} == {len(rows[0]) + 1}
    assert (len(markdown), "[a]\\(b) \\<b\\>" in markdown[6]) == (8, True)

    (tmp_path / "runs" / "cut.json").write_text("{")
    assert export(tmp_path, "csv").exit_code == 2


def test_a_single_run_names_its_torch_and_claims_nothing_of_others(tmp_path, make, scenario, visit):
    page = visit(make.site(tmp_path, scenario("2.4.1")))
    assert page.inner_text("h1") == "torch 2.4.1 on the CPU: nothing needs attention."
    assert "100 samples/s" in page.inner_text(".main td >> nth=0")
    assert page.get_attribute(".main td a >> nth=0", "href") == f"cases/{CASE}.html#scenario-a"
    assert page.locator(".panels section").count() == 0
    assert "every release" not in page.inner_text("main")
    assert "ampsuite matrix --torch 2.4.1," in page.inner_text("#next")
    address = page.get_attribute("a[download]", "href")
    assert (tmp_path / "site" / address).read_text().startswith(",".join(CONTRACT))


def test_a_slowdown_is_in_the_sentence(tmp_path, make, scenario, visit):
    records = scenario("2.5.1"), scenario("2.6.0"), paired(make, "2.6.0", "2.5.1", 0.5)
    page = visit(make.site(tmp_path, *records))
    assert page.inner_text("h1").endswith("on the CPU: a slowdown in torch 2.6.0.")


def test_three_gpus_by_eighteen_releases(tmp_path, make, scenario, visit):
    def run(name, rate, release):
        verdict = "changed" if (name, release) == ("Tesla T4", "2.15.0") else "reproduced"
        return scenario(release, rate, verdict, on=gpu(name))

    rates = {"NVIDIA A100": 400, "NVIDIA H100": 800, "Tesla T4": 200}
    records = [run(*each, release.torch) for each in rates.items() for release in RELEASES]
    on_the_cpu = scenario("2.15.0", 9000, size="small")
    page = visit(make.site(tmp_path, *records, on_the_cpu), viewport={"width": 1280, "height": 720})

    assert page.inner_text("#by-release h2") == "By release, on Tesla T4"
    assert page.eval_on_selector("#by-release .scroll", "e => e.scrollWidth <= e.clientWidth")
    side_by_side = page.locator("#by-hardware [data-precision=fp16] td")
    assert ["fastest" in text for text in side_by_side.all_inner_texts()] == [0, 1, 0, 0]
    widths = side_by_side.locator(".bar").evaluate_all("all => all.map(bar => bar.style.width)")
    assert widths == ["50%", "100%", "25%"]

    page.click("#by-release label:has([value=bf16])")
    page.click("#by-release nav >> text=NVIDIA H100")
    page.wait_for_url("**/tables/*precision=bf16")
    assert page.locator("[data-precision]:visible th").all_inner_texts()[0].startswith("bf16")
    assert page.locator("[data-precision]:visible").count() == 1

    page.goto((tmp_path / "site" / "index.html").as_uri())
    page.click("#by-release td.unexpected a")
    page.wait_for_url("**/cases/*")
    assert "2.15.0 on Tesla T4" in page.inner_text("tr:has(:target) th")
