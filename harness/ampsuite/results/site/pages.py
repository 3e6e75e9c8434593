"""Renders every file of the site."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

import jinja2

from ampsuite import __version__
from ampsuite.causes import CAUSES, FAMILIES
from ampsuite.common.gpus import PRECISIONS
from ampsuite.common.releases import release_order
from ampsuite.common.text import counted
from ampsuite.results.formatting import memory, rate
from ampsuite.results.gate.accepted import Accepted
from ampsuite.results.gate.changes import changed_sweep_facts
from ampsuite.results.gate.compare import hardware_name
from ampsuite.results.gate.speed import slowdowns, speed_flags
from ampsuite.results.history.merge import History
from ampsuite.results.history.problems import started
from ampsuite.results.history.throughput import machine_of, speed_series
from ampsuite.results.records.write import redact
from ampsuite.results.site import addresses, filters, news, plots, throughput
from ampsuite.results.site.archive import known_cases
from ampsuite.results.site.bands import what_changes
from ampsuite.results.site.columns import anchor, by_hardware, spans, trouble
from ampsuite.results.site.diff import diff_lines, highlight
from ampsuite.results.site.gpu_support import build_gpu_support
from ampsuite.results.site.grid import build_grids, split_by_case
from ampsuite.results.site.overview import build_overview, next_command, what_ran
from ampsuite.results.site.scenarios import build_scenarios, export_command
from ampsuite.results.site.search import search_data
from ampsuite.results.site.side_by_side import SideBySide, release_labels
from ampsuite.results.site.states import STATES
from ampsuite.results.site.sweep import CELLS, build_sweep
from ampsuite.results.site.views import Views
from ampsuite.results.table.export import as_csv
from ampsuite.results.table.model import STATUSES, Table
from ampsuite.results.torch_bugs import torch_bugs


def render_site(history: History, accepted: Sequence[Accepted]) -> Iterator[tuple[str, str]]:
    """(address, text) of each file. The front page is last, so its links are never early."""
    table = Table(history)
    columns, cases, comparisons = table.recorded, known_cases(history), history.comparisons()
    along, is_earlier = news.along_releases(columns), history.is_earlier()
    grids, sweep = build_grids(columns, cases, along), build_sweep(columns)
    support, series = build_gpu_support(columns), speed_series(columns)
    gaps = [replace(each, detail=redact(each.detail)) for each in history.general_problems()]
    findings = {row.finding.id for row in sweep.rows}
    results = {name for column in columns for name in column.results}
    address_of = functools.partial(
        addresses.change_address, cases=cases, findings=findings, results=results
    )
    views, flags = Views(table), speed_flags(history, accepted)
    filled = {
        "compare": len(columns) > 1,
        "sweep": sweep.columns,
        "throughput": series or comparisons,
    }
    common = {
        "overview": build_overview(columns, comparisons, gaps, accepted, flags),
        "views": views,
        "empty_pages": {name for name, content in filled.items() if not content},
        "columns": columns,
        "cases": cases,
        "record_count": len(history.entries),
        "last_run": max((entry.record for entry in history.entries), key=started),
        "is_earlier": is_earlier,
        "address_of": address_of,
        "gaps": gaps,
        "bugs": torch_bugs(columns),
        "sweep": sweep,
        "findings": findings,
        "labels": release_labels(columns),
        "suspected": slowdowns(series),
    }

    def page(address: str, template: str = "", **values: Any) -> tuple[str, str]:
        root = "../" * address.count("/")
        source = _environment().get_template(template or address)
        return address, source.render(common, address=address, root=root, **values)

    for asset in (resources.files(__package__) / "assets").iterdir():
        if asset.name.endswith((".css", ".js")):
            yield f"assets/{asset.name}", asset.read_text(encoding="utf-8")
    searched = search_data(columns, cases, sweep.rows, support.cards)
    yield "assets/search-data.js", filters.as_script("SEARCH", searched)
    unread = [problem for problem in gaps if problem.kind == "unreadable"]
    compared = SideBySide(columns, unread, accepted, address_of, history.timings()).data()
    yield "assets/compare-data.js", filters.as_script("COMPARE", compared)
    causes = {case: set[str]() for case in cases}
    grids_of = split_by_case(grids)
    for case in cases.values():
        scenarios = build_scenarios(case, columns)
        causes[case.id].update(scenario.cause for scenario in scenarios if scenario.cause)
        yield page(
            addresses.case_address(case.id),
            "case.html",
            case=case,
            scenarios=scenarios,
            grids=grids_of.get(case.id, []),
        )
    for row in sweep.rows:
        yield page(addresses.finding_address(row.finding.id), "finding.html", row=row)
    yield page("sweep.html")
    named = sorted({cause for each in causes.values() for cause in each})
    yield page("causes.html", causes_of=causes, own_causes=[c for c in named if c not in CAUSES])
    yield page("gpus.html", support=support)
    yield page("throughput.html", machines=throughput.build_tables(series), comparisons=comparisons)
    releases = sorted({c.environment.release for c in columns if c.results}, key=release_order)
    yield page("bugs.html", releases=releases)
    yield page("runs.html")
    yield page("compare.html")
    yield page("matrix.html", grids=grids, causes=named)
    yield addresses.CSV_ADDRESS, as_csv(table)
    for view in (*views.of_hardware, *views.of_releases):
        yield page(view.address, "view.html", view=view)
    real = [group for group in table.by_hardware.values() if not group[0].is_profile]
    by_release = [build_grids(group, cases, along)[0] for group in real if len(group) > 1]
    yield page(
        "index.html",
        recent=news.since_last_run(columns),
        behind=news.left_behind(columns, is_earlier),
        steps=news.between_releases(columns, along),
        changing=what_changes(by_release),
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ampsuite.results.site"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    functions = (
        *(filters.inline, filters.prose, filters.clip, filters.pairs, filters.date, filters.day),
        *(filters.measurements, filters.observed, filters.as_download, highlight, diff_lines),
        *(counted, rate, memory, anchor, spans, trouble, by_hardware, hardware_name, machine_of),
        *(addresses.slug, addresses.case_address, addresses.short_name, addresses.result_anchor),
        *(addresses.finding_address, export_command, changed_sweep_facts, throughput.row_anchor),
        *(plots.plot_rows, plots.nights_plots, filters.listed, what_ran, next_command),
    )
    environment.filters.update({function.__name__: function for function in functions})
    environment.tests["web_address"] = addresses.is_web_address
    environment.globals.update(
        STATES=STATES,
        STATUSES=STATUSES,
        PRECISIONS=PRECISIONS,
        CSV_ADDRESS=addresses.CSV_ADDRESS,
        CELLS=CELLS,
        CAUSES=CAUSES,
        FAMILIES=FAMILIES,
        VERSION=__version__,
        AREA=plots,
    )
    return environment
