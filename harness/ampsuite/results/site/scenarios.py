"""A case's page, scenario by scenario: where it fails, what was seen, and how to rerun it."""

import functools
import shlex
from collections import defaultdict
from dataclasses import dataclass

from ampsuite.results.gate.signatures import failure_of, stable_wording
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.records.schema import CaseText, Result, ScenarioText, ScriptPair
from ampsuite.results.records.write import publishable_case
from ampsuite.results.site.addresses import short_name
from ampsuite.results.site.archive import KnownCase
from ampsuite.results.site.columns import describe
from ampsuite.results.site.states import SEVERITY, is_unexpected
from ampsuite.results.torch_bugs import occurs

_Cell = tuple[Timeline, Result]
_Reach = tuple[str, str, str]  # a state, words of its own, and the columns that are in it


@dataclass(frozen=True)
class Agreement:
    """What one or more columns saw alike, measurements aside."""

    cells: list[_Cell]
    where: str
    varies: bool  # in its measurements
    other_code: bool  # it was run when the scenario's source was not the one shown


@dataclass(frozen=True)
class Variant:
    """One result id: a scenario with one value of its parameter."""

    id: str
    observations: list[Agreement]
    plotted: _Cell | None
    commands: list[tuple[str, str]]  # purpose, command
    unexpected: bool


@dataclass(frozen=True)
class ScenarioView:
    name: str
    text: ScenarioText
    cause: str | None
    symptoms: list[tuple[Result, str]]  # each way in which it fails, and where
    reach: list[_Reach]
    variants: list[Variant]
    script_of: str  # the result whose scripts are shown
    scripts: ScriptPair | None
    export: str  # the command that prints it


def build_scenarios(case: KnownCase, columns: list[Timeline]) -> list[ScenarioView]:
    """Those that fail come first, and controls last."""
    columns = [column for column in columns if not column.is_profile or case.id in column.by_case]
    cells: dict[str, list[_Cell]] = {name: [] for name in case.text.scenarios}
    for column in columns:
        for result in column.by_case.get(case.id, []):
            cells.setdefault(result.scenario, []).append((column, result))
    scenarios = [_scenario(case, name, found, columns) for name, found in cells.items()]
    return sorted(scenarios, key=lambda each: (not each.cause, not each.symptoms))


def _scenario(
    case: KnownCase, name: str, cells: list[_Cell], columns: list[Timeline]
) -> ScenarioView:
    texts = [case.text.scenarios.get(name), *map(_text_as_run, reversed(cells))]
    text = next(filter(None, texts), ScenarioText())
    by_id: dict[str, list[_Cell]] = defaultdict(list)
    for cell in cells:
        by_id[cell[1].id].append(cell)
    failing = [cell for cell in cells if occurs(cell[1]) and cell[1].message]
    last_fails = {result.id: columns.index(column) for column, result in failing}
    script_of = max(
        by_id, key=lambda each: (each in case.scripts, last_fails.get(each, -1)), default=case.id
    )
    return ScenarioView(
        name=name,
        text=text,
        cause=text.cause or next((result.cause for _, result in cells if result.cause), None),
        symptoms=_symptoms(failing, columns),
        reach=_reach_by_variant(by_id, columns),
        variants=[_variant(found, text, columns) for found in by_id.values()],
        script_of=script_of,
        scripts=case.scripts.get(script_of),
        export=_export(script_of, case.id, case.text.folder),
    )


def _symptoms(failing: list[_Cell], columns: list[Timeline]) -> list[tuple[Result, str]]:
    """One for each failure that the case tells apart. A mere change of wording is none."""
    by_expectation: dict[tuple[str, str], list[_Cell]] = defaultdict(list)
    for cell in failing:
        by_expectation[cell[1].verdict, cell[1].expected].append(cell)
    ways: dict[str, list[_Cell]] = defaultdict(list)
    for cells in by_expectation.values():
        ways[failure_of(_most_telling(cells)[1])] += cells
    return [
        (_most_telling(cells)[1], describe({column for column, _ in cells}, columns))
        for cells in ways.values()
    ]


def _text_as_run(cell: _Cell) -> ScenarioText | None:
    column, result = cell
    case = column.run_of(result).cases.get(result.case)
    return publishable_case(case).scenarios.get(result.scenario) if case else None


def _most_telling(cells: list[_Cell]) -> _Cell:
    """A surprise if there is one, else a failure; unemulated if possible; the newest release."""
    return max(
        reversed(cells),
        key=lambda c: (is_unexpected(c[1]), bool(occurs(c[1])), c[1].evidence != "emulated"),
    )


def _reach_by_variant(by_id: dict[str, list[_Cell]], columns: list[Timeline]) -> list[_Reach]:
    """Variants are named where they differ, so that one that is mended does not read as failing."""
    names: dict[tuple[_Reach, ...], list[str]] = defaultdict(list)
    for name, cells in by_id.items():
        names[tuple(_reach(cells, columns))].append(short_name(name, cells[0][1].case))
    return [
        (state, words, f"{', '.join(variants)}: {where}" if len(names) > 1 else where)
        for reach, variants in names.items()
        for state, words, where in reach
    ]


def _reach(cells: list[_Cell], columns: list[Timeline]) -> list[_Reach]:
    manners = {_manner(result) for _, result in cells} - {""}
    states = {c: (r.verdict, _manner(r) if len(manners) > 1 else "") for c, r in cells}
    emulated = {column for column, result in cells if result.evidence == "emulated"}
    reach: list[_Reach] = []
    for state in sorted(dict.fromkeys(states.values()), key=lambda state: SEVERITY[state[0]]):
        inside = {column for column, own in states.items() if own == state}
        where = describe(inside, columns)
        if shimmed := {column for column in inside & emulated if not column.is_profile}:
            part = "" if shimmed == inside else f": {describe(shimmed, columns)}"
            where += f" (emulated{part})"
        reach.append((*state, where))
    return reach


def _manner(result: Result) -> str:
    if result.verdict != "reproduced":
        return ""
    return "raises an error" if result.raised else "fails silently" if result.symptom else ""


def _variant(cells: list[_Cell], text: ScenarioText, columns: list[Timeline]) -> Variant:
    alike: dict[tuple[object, ...], list[_Cell]] = defaultdict(list)
    for cell in cells:
        r, as_run = cell[1], _text_as_run(cell) or text
        other_code = (as_run.broken, as_run.fixed) != (text.broken, text.fixed)
        wording = stable_wording(r.message[:2_000])
        alike[other_code, r.verdict, r.evidence, r.expected, r.unverified, wording].append(cell)
    observations = [
        Agreement(
            cells=group,
            where=describe({column for column, _ in group}, columns),
            varies=any(_details(r) != _details(group[0][1]) for _, r in group),
            other_code=bool(key[0]),
        )
        for key, group in alike.items()
    ]
    curved = [cell for cell in cells if any(c.loss or c.scale for c in cell[1].curves.values())]
    return Variant(
        id=cells[0][1].id,
        observations=observations,
        plotted=_most_telling(curved) if curved else None,
        commands=_commands(_most_telling(cells), text),
        unexpected=any(is_unexpected(result) for _, result in cells),
    )


def _details(result: Result) -> tuple[object, ...]:
    return result.message, result.notes, result.facts


def export_command(name: str, *options: str) -> str:
    return shlex.join(["ampsuite", "repro", *options, *["--"] * name.startswith("-"), name])


def _export(result_id: str, case: str, folder: str, *options: str) -> str:
    part = short_name(result_id, case)
    own = [f"--cases={folder}"] if folder else []
    return export_command(result_id if part == result_id else f"{case}:{part}", *own, *options)


def _commands(cell: _Cell, text: ScenarioText) -> list[tuple[str, str]]:
    column, result = cell
    device = ["--gpu", column.environment.device] if column.is_profile else []
    if column.environment.device == "cuda":
        device = ["--device", "cuda"]
    folder = column.run_of(result).cases.get(result.case, CaseText()).folder
    own = [f"--cases={folder}"] if folder else []
    chosen = [*device, *own, "--case", result.id]
    release = column.release
    reruns = [
        ("Rerun", shlex.join(["ampsuite", "run", *chosen])),
        (
            f"Rerun on {column.label}",
            shlex.join(["ampsuite", "matrix", "--torch", release, *chosen]),
        ),
    ]
    export = functools.partial(_export, result.id, result.case, folder)
    if text.broken is None and not result.cause:
        return [*reruns, ("Export", f"{export()} > repro.py")]
    return [
        *reruns,
        ("Export", f"{export()} > broken.py"),
        ("Export the fix", f"{export('--fixed')} > fixed.py"),
    ]
