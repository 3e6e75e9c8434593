"""Renders every file of the site."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

import jinja2

from ampsuite import __version__
from ampsuite.causes import CAUSES, FAMILIES
from ampsuite.compare.accepted import Accepted
from ampsuite.compare.sweeps import sweep_lapses
from ampsuite.compare.wording import counted
from ampsuite.records.history import History
from ampsuite.records.problems import started
from ampsuite.records.torch_bugs import torch_bugs
from ampsuite.records.write import anonymous
from ampsuite.releases import release_order
from ampsuite.report import addresses, filters, news, plots, throughput
from ampsuite.report.archive import known_cases
from ampsuite.report.columns import anchor, by_hardware, spans, trouble
from ampsuite.report.diff import diff_lines
from ampsuite.report.gpu_support import build_gpu_support
from ampsuite.report.grid import build_grids, split_by_case
from ampsuite.report.overview import build_overview
from ampsuite.report.scenarios import build_scenarios, export_command
from ampsuite.report.search import search_script
from ampsuite.report.states import STATES
from ampsuite.report.sweep import CELLS, build_sweep


def render_site(history: History, accepted: Sequence[Accepted]) -> Iterator[tuple[str, str]]:
    """(address, text) of each file. The front page is last, so its links are never early."""
    columns, cases, comparisons = history.columns(), known_cases(history), history.comparisons()
    grids, bugs = build_grids(columns, cases), torch_bugs(columns)
    sweep = build_sweep(columns)
    records = [entry.record for entry in history.entries]
    gaps = [replace(each, detail=anonymous(each.detail)) for each in history.gaps()]
    common = {
        "columns": columns,
        "cases": cases,
        "record_count": len(records),
        "last_run": max(records, key=started),
        "gaps": gaps,
        "bugs": bugs,
        "sweep": sweep,
        "findings": {row.finding.id for row in sweep.rows},
    }

    def page(address: str, template: str = "", **values: Any) -> tuple[str, str]:
        root = "../" * address.count("/")
        source = _environment().get_template(template or address)
        return address, source.render(common, address=address, root=root, **values)

    for asset in (resources.files(__package__) / "assets").iterdir():
        if asset.name.endswith((".css", ".js")):
            yield f"assets/{asset.name}", asset.read_text(encoding="utf-8")
    yield "assets/search-data.js", search_script(columns, cases)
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
    own_causes = sorted({cause for each in causes.values() for cause in each} - CAUSES.keys())
    yield page("causes.html", causes_of=causes, own_causes=own_causes)
    yield page("gpus.html", support=build_gpu_support(columns))
    yield page(
        "throughput.html", machines=throughput.build_tables(records), comparisons=comparisons
    )
    releases = sorted({c.environment.release for c in columns if c.results}, key=release_order)
    yield page("bugs.html", releases=releases)
    yield page("runs.html")
    yield page(
        "index.html",
        overview=build_overview(columns, comparisons, gaps, accepted),
        recent=news.since_last_run(columns),
        behind=news.left_behind(columns),
        steps=news.between_releases(columns),
        grids=grids,
        causes=sorted({r.cause for c in columns for r in c.results.values() if r.cause}),
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ampsuite.report"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    functions = (
        *(filters.inline, filters.prose, filters.clip, filters.rate, filters.memory),
        *(filters.date, filters.pairs, counted, anchor, spans, trouble),
        *(addresses.slug, addresses.case_address, addresses.short_name, addresses.result_anchor),
        *(addresses.finding_address, export_command, sweep_lapses),
        *(by_hardware, diff_lines, plots.plot_rows, plots.sparkline, throughput.machine_of),
    )
    environment.filters.update({function.__name__: function for function in functions})
    environment.tests["web_address"] = addresses.is_web_address
    environment.globals.update(
        STATES=STATES,
        CELLS=CELLS,
        CAUSES=CAUSES,
        FAMILIES=FAMILIES,
        VERSION=__version__,
        AREA=plots,
    )
    return environment
