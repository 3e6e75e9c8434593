"""The data behind the search box, and the real messages that the page of causes shows.

An *answer* is a place on the site with a fix and a script: a scenario of a case, or a bug that only
the sweep shows. The browser ranks causes as `ampsuite explain` does, and then picks an answer for
each.
"""

from collections.abc import Iterable, Mapping, Sequence

from ampsuite.causes import CAUSES
from ampsuite.causes.matcher import for_browser
from ampsuite.results.formatting import one_line
from ampsuite.results.gate.signatures import stable_wording
from ampsuite.results.site.addresses import bug_address
from ampsuite.results.site.bugs import BugRow
from ampsuite.results.site.cases import Scenario
from ampsuite.results.site.gpus import GpuRow
from ampsuite.results.site.markup import clip, measurements
from ampsuite.results.site.wording import as_title
from ampsuite.results.torch_bugs import occurs

_OF_A_CAUSE = ("id", "summary", "fix", "tell_apart", "case")
_LONGEST = 300  # characters of a message
_EXAMPLES = 3


def search_data(
    scenarios: Iterable[Scenario], bugs: Sequence[BugRow], gpus: Iterable[GpuRow]
) -> dict[str, object]:
    of_case = {row.bug.case: row for row in bugs if row.bug.case}
    return {
        "knowledge": for_browser(),
        "causes": [{key: getattr(cause, key) for key in _OF_A_CAUSE} for cause in CAUSES.values()],
        "answers": [
            *(_scenario(each, of_case.get(each.case.id)) for each in scenarios if each.variants),
            *(_swept_bug(row) for row in bugs if not row.bug.case),
        ],
        "gpus": list(map(_gpu, gpus)),
    }


def example_messages(scenarios: Iterable[Scenario]) -> list[str]:
    """A few errors that torch really raised, from different scenarios where there are several."""
    found = {
        stable_wording(result.raised.text): f"{result.raised.type}: {result.raised.text}"
        for scenario in scenarios
        for result, _ in scenario.symptoms
        if result.raised and result.raised.text
    }
    return [one_line(message, 200) for message in found.values()][:_EXAMPLES]


def by_cause(scenarios: Mapping[str, list[Scenario]]) -> dict[str, list[Scenario]]:
    """A cause's own case comes first, and torch's bugs, which are rarer than mistakes, last."""
    found: dict[str, list[Scenario]] = {}
    for scenario in (each for group in scenarios.values() for each in group):
        if scenario.cause:
            found.setdefault(scenario.cause, []).append(scenario)
    for cause, group in found.items():
        own = CAUSES[cause].case if cause in CAUSES else cause
        group.sort(key=lambda each: (each.case.id != own, each.case.family == "torch-bugs"))
    return found


def _printed(scenario: Scenario) -> list[str]:
    """The errors and warnings that a user would have seen, in each release's wording."""
    texts = []
    for observation in (each for variant in scenario.variants for each in variant.observations):
        if occurs(result := observation.shown[1]):
            texts.append(result.raised.text if result.raised else "")
            # A warning of torch's is kept as a note.
            texts += [note for note in measurements(result).values() if note.count(" ") > 2]
    distinct = {stable_wording(text[:_LONGEST]): text for text in texts if text}
    return [clip(text, _LONGEST) for text in distinct.values()]


def _scenario(scenario: Scenario, row: BugRow | None) -> dict[str, object]:
    case = scenario.case
    is_one_of_several = sum(bool(each.cause) for each in case.text.scenarios.values()) > 1
    silent = [result.symptom for result, _ in scenario.symptoms]
    return {
        "id": f"{case.id}:{scenario.name}",
        "case": case.id,
        "title": case.title,
        "part": as_title(scenario.name) if is_one_of_several else "",
        "address": scenario.address,
        "script": scenario.script_address,
        "cause": scenario.cause,
        "fix": scenario.text.fix,
        "fails": bool(scenario.symptoms),
        "bug": _bug(row) if row and case.family == "torch-bugs" else None,
        "messages": _printed(scenario),
        "about": " ".join([scenario.name, scenario.text.doc, scenario.text.fix, *silent]),
        "background": " ".join([case.text.doc, *case.text.sources])[:3000],
    }


def _swept_bug(row: BugRow) -> dict[str, object]:
    bug = row.bug
    subjects = (name for each in bug.findings for name in (each.newest.subject, *each.newest.also))
    return {
        "id": bug.id,
        "case": "",
        "findings": [each.newest.id for each in bug.findings],
        "title": one_line(bug.title, _LONGEST),
        "address": bug_address(bug),
        "script": row.script_address,
        "cause": "torch-bug",
        "fix": bug.workaround,
        "fails": True,
        "bug": _bug(row),
        "messages": [clip(message, 2 * _LONGEST) for message in row.messages],
        "about": " ".join(subjects)[:2000],
        "background": bug.note,
    }


def _bug(row: BugRow) -> dict[str, object]:
    label = "a bug in torch" if row.bug.is_counted else "seen by the sweep"
    return {"label": label, "releases": row.releases, "present": row.bug.status == "present"}


def _gpu(row: GpuRow) -> dict[str, object]:
    return {
        "names": row.search_names,
        "title": "" if row.emulated else row.models[0],
        "capability": row.capability or "unknown",
        "precision": row.precision_advice,
        "kernels": row.kernel_advice,
        "emulated": row.emulated,
        "address": f"gpus.html#{row.anchor}",
    }
