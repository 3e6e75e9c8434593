"""torch's own bugs as the records show them. The report and the docs both list these."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ampsuite.causes import CAUSES
from ampsuite.common.releases import release_order
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.records.schema import CaseText, Result

FAMILY = "torch-bugs"
_OCCURS = {
    "reproduced": True,
    "regressed": True,
    "changed": True,
    "absent": False,
    "vanished": False,
}


@dataclass(frozen=True)
class TorchBug:
    case: str
    text: CaseText
    # Alive: some result occurs on the newest release that answered for it. Unverified: no run has
    # seen it, so it needs a GPU, or a release that was not run.
    status: Literal["alive", "mended", "unverified"]
    releases: list[str]  # on which it occurs, oldest first
    emulated: bool  # wherever it occurs


def torch_bugs(columns: Iterable[Timeline]) -> list[TorchBug]:
    """A result that crashed, went missing or could not run does not show that a bug is mended."""
    texts: dict[str, CaseText] = {}
    seen: dict[str, list[tuple[str, Result]]] = defaultdict(list)
    for column in sorted(columns, key=lambda column: release_order(column.environment.release)):
        answers: dict[str, Result] = {}
        for entry in column.entries:
            texts |= entry.record.cases
            answers |= {r.id: r for r in entry.record.results if occurs(r) is not None}
        for result in (column.results | answers).values():
            seen[result.case].append((column.environment.release, result))
    bugs = []
    for case, found in sorted(seen.items()):
        text = texts.get(case, CaseText())
        if own := [each for each in found if FAMILY in (text.family, _family(each[1].cause))]:
            bugs.append(_bug(case, text, own))
    return bugs


def occurs(result: Result) -> bool | None:
    return _OCCURS.get(result.verdict) if result.occurs is None else result.occurs


def _family(cause: str | None) -> str:
    return CAUSES[cause].family if cause in CAUSES else ""


def _bug(case: str, text: CaseText, found: list[tuple[str, Result]]) -> TorchBug:
    newest = {result.id: release for release, result in found if occurs(result) is not None}
    failing = [(release, result) for release, result in found if occurs(result)]
    alive = any(newest[result.id] == release for release, result in failing)
    return TorchBug(
        case,
        text,
        "alive" if alive else "mended" if failing else "unverified",
        list(dict.fromkeys(release for release, _ in failing)),
        bool(failing) and all(result.evidence == "emulated" for _, result in failing),
    )
