"""A case's page, scenario by scenario: the symptom, the fix, who is affected, and what was seen."""

import functools
import shlex
from collections import defaultdict
from dataclasses import dataclass

from ampsuite.causes import CAUSES, FAMILIES
from ampsuite.common.gpus import PRECISIONS
from ampsuite.common.text import listed
from ampsuite.results.gate.signatures import failure_of, stable_wording
from ampsuite.results.history.merge import History
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.records.schema import (
    ENVIRONMENT,
    CaseText,
    Record,
    Result,
    ScenarioText,
    ScriptPair,
    scripts_of,
)
from ampsuite.results.records.write import publishable_case
from ampsuite.results.site.addresses import case_address, scenario_address, short_name, slug
from ampsuite.results.site.wording import as_title, describe, is_unexpected, places, spans
from ampsuite.results.torch_bugs import FAMILY, checked_releases, occurs, release_states

_Cell = tuple[Timeline, Result]

# The families of causes that have nothing to do with the hardware, and how to say so.
_ANY_GPU = {
    **dict.fromkeys(("gradients", "scaler-calls", "state"), "This is a mistake in the loop"),
    "range": "This comes from the numbers in the model or its data",
}


@dataclass(frozen=True)
class KnownCase:
    id: str
    text: CaseText
    last_run: Record
    scripts: dict[str, ScriptPair]  # by result id

    @property
    def title(self) -> str:
        return self.text.title or self.id

    @property
    def family(self) -> str:
        """A record need not describe its cases."""
        return self.text.family or (CAUSES[self.id].family if self.id in CAUSES else "other")

    @property
    def family_title(self) -> str:
        return FAMILIES.get(self.family, as_title(self.family))


@dataclass(frozen=True)
class Observation:
    """What one or more environments saw alike, measurements aside."""

    cells: list[_Cell]
    where: str
    varies: bool  # in its measurements
    other_code: bool  # it was run when the scenario's source was not the one shown

    @property
    def shown(self) -> _Cell:
        return _most_telling(self.cells)


@dataclass(frozen=True)
class Variant:
    """One result id: a scenario with one value of its parameter, in one precision."""

    id: str
    observations: list[Observation]
    plotted: _Cell | None
    commands: list[tuple[str, str]]  # purpose, command
    unexpected: bool


@dataclass(frozen=True)
class Scenario:
    case: KnownCase
    name: str
    text: ScenarioText
    cause: str | None
    symptoms: list[tuple[Result, str]]  # each way in which it fails, and when it fails so
    affects: str
    variants: list[Variant]
    script_of: str  # the result whose scripts are shown

    @property
    def address(self) -> str:
        return scenario_address(self.case.id, self.name)

    @property
    def script_address(self) -> str:
        return f"{case_address(self.case.id)}#script-{slug(self.name)}"

    @property
    def scripts(self) -> ScriptPair | None:
        return self.case.scripts.get(self.script_of)

    @property
    def export(self) -> str:
        """The command that prints the script."""
        return _export(self.script_of, self.case.id, self.case.text.folder)

    @property
    def fix(self) -> str:
        """Its own, which matches its diff. An older record has only the cause's advice."""
        return self.text.fix or (CAUSES[self.cause].fix if self.cause in CAUSES else "")


def known_cases(history: History) -> dict[str, KnownCase]:
    """Each case with the text, and each script, of the newest record that has them."""
    texts: dict[str, CaseText] = {}
    last_runs: dict[str, Record] = {}
    packed: dict[str, dict[str, CaseText]] = defaultdict(dict)  # a narrowed run has only some
    for entry in sorted(history.entries, key=lambda entry: entry.order):
        # An older ampsuite wrote a team's source into its records.
        cases = {case: publishable_case(text) for case, text in entry.record.cases.items()}
        texts |= cases
        for case, text in cases.items():
            packed[case].pop(text.scripts, None)
            packed[case][text.scripts] = text
        last_runs |= {r.case: entry.record for r in entry.record.results if r.id != ENVIRONMENT}
    found = {}
    for case, run in sorted(last_runs.items()):
        scripts = {k: v for text in packed[case].values() for k, v in scripts_of(text).items()}
        found[case] = KnownCase(case, texts.get(case, CaseText()), run, scripts)
    return found


def build_scenarios(case: KnownCase, timelines: list[Timeline]) -> list[Scenario]:
    """Those that fail come first, in the case's own order, and controls last."""
    timelines = [each for each in timelines if not each.is_profile or case.id in each.by_case]
    cells: dict[str, list[_Cell]] = {name: [] for name in case.text.scenarios}
    for timeline in timelines:
        for result in timeline.by_case.get(case.id, []):
            cells.setdefault(result.scenario, []).append((timeline, result))
    releases = checked_releases(timelines)
    scenarios = [_scenario(case, name, found, timelines, releases) for name, found in cells.items()]
    return sorted(scenarios, key=lambda each: (not each.cause, not each.symptoms))


def _scenario(
    case: KnownCase, name: str, cells: list[_Cell], timelines: list[Timeline], releases: list[str]
) -> Scenario:
    as_run = map(_text_as_run, reversed(cells))
    text = case.text.scenarios.get(name) or next(filter(None, as_run), ScenarioText())
    cause = text.cause or next((result.cause for _, result in cells if result.cause), None)
    by_id: dict[str, list[_Cell]] = defaultdict(list)
    for cell in cells:
        by_id[cell[1].id].append(cell)
    failing = [cell for cell in cells if occurs(cell[1])]
    last_fails: dict[str, int] = defaultdict(lambda: -1)
    for timeline, result in failing:
        last_fails[result.id] = max(last_fails[result.id], releases.index(timeline.release))
    family = CAUSES[cause].family if cause in CAUSES else ""
    return Scenario(
        case=case,
        name=name,
        text=text,
        cause=cause,
        symptoms=_symptoms([cell for cell in failing if cell[1].message], releases),
        affects=_affects(cells, FAMILY if case.family == FAMILY else family, timelines, releases),
        variants=[_variant(found, text, timelines) for found in by_id.values()],
        script_of=max(
            by_id, key=lambda id_: (id_ in case.scripts, last_fails[id_]), default=case.id
        ),
    )


def _symptoms(failing: list[_Cell], releases: list[str]) -> list[tuple[Result, str]]:
    """One for each failure that the case tells apart. A mere change of wording is none."""
    by_expectation: dict[tuple[str, str], list[_Cell]] = defaultdict(list)
    for cell in failing:
        by_expectation[cell[1].verdict, cell[1].expected].append(cell)
    ways: dict[str, list[_Cell]] = defaultdict(list)
    for cells in by_expectation.values():
        ways[failure_of(_most_telling(cells)[1])] += cells
    precisions = _precisions(failing)

    def when(cells: list[_Cell]) -> str:
        own, own_releases = _precisions(cells), {timeline.release for timeline, _ in cells}
        if own and own != precisions:
            return f"In {listed(own)}"
        return f"On torch {spans(own_releases, releases)}"

    return [(_most_telling(cells)[1], when(cells)) for cells in ways.values()]


def _precisions(cells: list[_Cell]) -> list[str]:
    used = {result.precision for _, result in cells}
    return [precision for precision in PRECISIONS if precision in used]


def _affects(
    cells: list[_Cell], family: str, timelines: list[Timeline], releases: list[str]
) -> str:
    """Which releases, precisions and GPUs show the failure, in plain sentences."""
    answered = [cell for cell in cells if occurs(cell[1]) is not None]
    failing = [cell for cell in answered if occurs(cell[1])]
    if not answered:
        reason = cells[-1][1].message if cells and cells[-1][1].verdict == "unsupported" else ""
        return f"Not known, as it did not run here{': ' * bool(reason)}{reason.rstrip('.')}."
    if not failing:
        tested = spans({timeline.release for timeline, _ in answered}, releases)
        return f"It works with torch {tested}, on {places([t for t, _ in answered])}."
    working = [each for each in _precisions(answered) if each not in _precisions(failing)]
    # A variant that never fails, as bf16 often does not, says nothing about releases or GPUs.
    names = {result.id for _, result in failing}
    cells, answered = ([cell for cell in each if cell[1].id in names] for each in (cells, answered))
    if family == "hardware":
        seen = _gpus(failing, timelines, releases)
        real = any(result.evidence == "gpu" for _, result in answered)
        return f"It depends on the GPU: {seen}.{' No real GPU was tested.' * (not real)}"
    sentences = [
        _releases(cells, releases),
        f"It does not happen in {' or '.join(working)}." if working else "",
        _gpu_evidence(answered, _ANY_GPU.get(family, "")),
    ]
    return " ".join(filter(None, sentences))


def _releases(cells: list[_Cell], releases: list[str]) -> str:
    states = release_states(cells, releases)
    affected = [release for release, state in states.items() if state == "present"]
    working = [release for release, state in states.items() if state == "absent"]
    if not affected:
        return "Only under emulation of CUDA."
    span = spans(affected, [release for release in states if release in (*affected, *working)])
    later = list(states)[list(states).index(affected[-1]) + 1 :]
    if fixed := [release for release in later if release in working]:
        return f"torch {span}; fixed in {fixed[0]}."
    skips = (r.message for t, r in cells if t.release in later and r.verdict == "unsupported")
    if reason := next(skips, ""):
        return f"torch {span}. Later releases could not run it: {reason.rstrip('.')}."
    if working:
        return f"torch {span}. It does not happen on {spans(working, states)}."
    if len(affected) == 1:
        return f"torch {span}, the only release that was tested."
    return f"Every release that was tested, {span}."


def _gpus(failing: list[_Cell], timelines: list[Timeline], releases: list[str]) -> str:
    """A CPU's run holds such a scenario too, for an emulated GPU that its result does not name."""
    on_gpus = {timeline for timeline, _ in failing if timeline.environment.gpu}
    if on_gpus:
        return f"it was seen with torch {describe(on_gpus, timelines)}"
    span = spans({timeline.release for timeline, _ in failing}, releases)
    return f"it was seen on an emulated one, with torch {span}"


def _gpu_evidence(answered: list[_Cell], why_any_gpu: str) -> str:
    on_gpus = [(timeline, result) for timeline, result in answered if result.evidence == "gpu"]
    failing = [timeline for timeline, result in on_gpus if occurs(result)]
    names = {timeline.hardware for timeline in failing}
    working = [timeline for timeline, _ in on_gpus if timeline.hardware not in names]
    if not on_gpus and why_any_gpu:
        return f"{why_any_gpu}, so the GPU should not matter; no real GPU was tested."
    if not on_gpus:
        seen = [result.evidence for _, result in answered if occurs(result)]
        return f"It was {'seen' if 'cpu' in seen else 'emulated'} on a CPU; no real GPU was tested."
    if not failing:
        return f"It does not happen on {places(working)}."
    return f"It happens on {places(failing)}{f', and not on {places(working)}' * bool(working)}."


def _text_as_run(cell: _Cell) -> ScenarioText | None:
    timeline, result = cell
    case = timeline.run_of(result).cases.get(result.case)
    return publishable_case(case).scenarios.get(result.scenario) if case else None


def _most_telling(cells: list[_Cell]) -> _Cell:
    """A surprise if there is one, else a failure; unemulated if possible; the newest release."""

    def merit(cell: _Cell) -> tuple[bool, ...]:
        timeline, result = cell
        is_real = result.evidence != "emulated"
        return is_unexpected(result), bool(occurs(result)), is_real, not timeline.is_profile

    return max(reversed(cells), key=merit)


def _variant(cells: list[_Cell], text: ScenarioText, timelines: list[Timeline]) -> Variant:
    alike: dict[tuple[object, ...], list[_Cell]] = defaultdict(list)
    for cell in cells:
        r, as_run = cell[1], _text_as_run(cell) or text
        other_code = (as_run.broken, as_run.fixed) != (text.broken, text.fixed)
        wording = stable_wording(r.message[:2_000])
        alike[other_code, r.verdict, r.evidence, r.expected, r.unverified, wording].append(cell)
    observations = [
        Observation(
            cells=group,
            where=describe({timeline for timeline, _ in group}, timelines),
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
    timeline, result = cell
    device = ["--gpu", timeline.environment.device] if timeline.is_profile else []
    if timeline.environment.device == "cuda":
        device = ["--device", "cuda"]
    folder = timeline.run_of(result).cases.get(result.case, CaseText()).folder
    own = [f"--cases={folder}"] if folder else []
    chosen = [*device, *own, "--case", result.id]
    on_its_release = ["ampsuite", "matrix", "--torch", timeline.release, *chosen]
    reruns = [
        ("Rerun", shlex.join(["ampsuite", "run", *chosen])),
        (f"Rerun on {timeline.label}", shlex.join(on_its_release)),
    ]
    export = functools.partial(_export, result.id, result.case, folder)
    if text.broken is None and not result.cause:
        return [*reruns, ("Export", f"{export()} > repro.py")]
    return [
        *reruns,
        ("Export", f"{export()} > broken.py"),
        ("Export the fix", f"{export('--fixed')} > fixed.py"),
    ]
