"""The data behind the search box: what `explain` knows, and the text that the site shows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ampsuite.causes import CAUSES
from ampsuite.causes.matcher import for_browser
from ampsuite.results.formatting import one_line
from ampsuite.results.gate.signatures import stable_wording
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.records.schema import Result
from ampsuite.results.site.addresses import case_address, finding_address, result_anchor
from ampsuite.results.site.archive import KnownCase
from ampsuite.results.site.columns import spans
from ampsuite.results.site.filters import measurements
from ampsuite.results.site.gpu_support import GpuRow
from ampsuite.results.site.sweep import FindingRow
from ampsuite.results.torch_bugs import occurs

_OF_A_CAUSE = ("id", "summary", "fix", "tell_apart")
_LONGEST = 300  # characters of a message
_Message = tuple[str, str, str]  # its text, its cause, and the anchor at which the page shows it


def search_data(
    columns: list[Timeline],
    cases: dict[str, KnownCase],
    findings: Sequence[FindingRow],
    cards: Sequence[GpuRow],
) -> dict[str, object]:
    messages: dict[str, dict[tuple[str, str], _Message]] = defaultdict(dict)
    for column in columns:
        for result in filter(occurs, column.results.values()):
            cause, anchor = result.cause or "", result_anchor(result.id, result.case)
            for text in _said(result):
                messages[result.case][stable_wording(text), cause] = text, cause, anchor
    return {
        "knowledge": for_browser(),
        "causes": [{key: getattr(cause, key) for key in _OF_A_CAUSE} for cause in CAUSES.values()],
        "cases": [_case(case, list(messages[case.id].values())) for case in cases.values()],
        "findings": list(map(_finding, findings)),
        "cards": list(map(_card, cards)),
    }


def _said(result: Result) -> Iterator[str]:
    """What a user would have seen. Older records hold it only inside their message."""
    yield (result.raised.text if result.raised else result.symptom or result.message)[:_LONGEST]
    # A warning of torch's is kept as a note.
    yield from (note[:_LONGEST] for note in measurements(result).values() if note.count(" ") > 2)


def _case(case: KnownCase, messages: list[_Message]) -> dict[str, object]:
    about = [f"{name} {each.doc}" for name, each in case.text.scenarios.items()]
    return {
        "id": case.id,
        "title": case.text.title,
        "address": case_address(case.id),
        "text": " ".join([case.text.doc, *about])[:4000],
        "messages": messages,
    }


def _finding(row: FindingRow) -> dict[str, object]:
    finding = row.finding
    return {
        "id": finding.subject,
        "title": one_line((row.triage and row.triage.title) or finding.detail),
        "address": finding_address(finding.id),
        "text": " ".join([finding.id, *finding.also])[:2000],
        "messages": [(finding.detail[: 2 * _LONGEST], "", "")],
    }


def _card(card: GpuRow) -> dict[str, object]:
    releases = {build.partition("+")[0]: has for build, has in card.kernels.items()}
    facts = [f"Capability {card.capability or 'unknown'}; native: {', '.join(card.native) or '?'}."]
    for wanted, words in ((True, "Kernels in"), (False, "None in")):
        if inside := spans({r for r, has in releases.items() if has is wanted}, list(releases)):
            facts.append(f"{words} the wheels of {inside}.")
    title = " ".join(facts + ["(Emulated: no such card ran.)"] * card.emulated)
    return {"id": card.name, "title": title, "address": f"gpus.html#{card.anchor}"}
