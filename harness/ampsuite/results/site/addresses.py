"""Stable, harmless file names and anchors for ids that come from records."""

import functools
import hashlib
import re
from collections.abc import Collection, Iterable, Mapping

from markupsafe import Markup

from ampsuite.results.gate.changes import Change
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.torch_bugs import TorchBug

CASE_FOLDER = "cases"
FINDING_FOLDER = "findings"
TABLE_FOLDER = "tables"
CSV_ADDRESS = "assets/results.csv"

_PLAIN = re.compile(r"[a-z0-9]+(?:[-_.][a-z0-9]+)*")
_RESERVED_ON_WINDOWS = re.compile(r"(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)")


@functools.lru_cache(maxsize=4096)
def slug(text: str) -> str:
    """The text itself if it is plain. Otherwise its words and a digest, so no two collide."""
    if len(text) <= 80 and _PLAIN.fullmatch(text) and not _RESERVED_ON_WINDOWS.match(text):
        return text
    words = "-".join(re.findall(r"[a-z0-9]+", text.lower()))[:60].strip("-")
    return f"{words or 'x'}--{hashlib.sha256(text.encode()).hexdigest()[:10]}"


def case_address(case: str) -> str:
    return f"{CASE_FOLDER}/{slug(case)}.html"


def scenario_address(case: str, scenario: str) -> str:
    return f"{case_address(case)}#scenario-{slug(scenario)}"


def finding_address(finding: str) -> str:
    return f"{FINDING_FOLDER}/{slug(finding)}.html"


def bug_address(bug: TorchBug) -> str:
    return case_address(bug.case) if bug.case else finding_address(bug.id)


def anchor(timeline: Timeline) -> str:
    return slug(f"{timeline.label}-{timeline.hardware}")


def short_name(result_id: str, case: str) -> str:
    """What a result's id adds to its case's: "scenario-parameter"."""
    if result_id.startswith(f"{case}[") and result_id.endswith("]"):
        return result_id[len(case) + 1 : -1]
    return result_id


def result_anchor(result_id: str, case: str) -> str:
    return f"result-{slug(short_name(result_id, case))}"


def cell_anchors(cells: Iterable[tuple[Timeline, object]], result: str) -> Markup:
    """Targets for the links from table cells. A page has thousands, which a template is slow at."""
    return Markup("".join(f'<i id="{result}@{anchor(timeline)}"></i>' for timeline, _ in cells))


def is_web_address(text: str) -> bool:
    return re.fullmatch(r"https?://[^\s<>\"]+", text) is not None


class Links:
    """The title and the address under which the site shows what a change is about."""

    def __init__(
        self, case_titles: Mapping[str, str], bugs: Iterable[TorchBug], results: Collection[str]
    ) -> None:
        self._cases, self._results = case_titles, results
        self._findings = {each.newest.id: bug.title for bug in bugs for each in bug.findings}

    def title(self, change: Change) -> str:
        titles, name = (self._findings, change.id) if change.sweep else (self._cases, change.case)
        return titles.get(name) or change.case or change.id

    def address(self, change: Change) -> str:
        """Empty for a change to a whole environment."""
        if change.sweep:
            return finding_address(change.id) if change.id in self._findings else "runs.html"
        if change.case not in self._cases:
            return ""
        target = f"#{result_anchor(change.id, change.case)}" if change.id in self._results else ""
        return case_address(change.case) + target
