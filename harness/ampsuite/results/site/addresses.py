"""Stable, harmless file names and anchors for ids that come from records."""

import functools
import hashlib
import re
from collections.abc import Container

from ampsuite.results.gate.changes import Change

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


def finding_address(finding: str) -> str:
    return f"{FINDING_FOLDER}/{slug(finding)}.html"


def short_name(result_id: str, case: str) -> str:
    """What a result's id adds to its case's: "scenario-parameter"."""
    if result_id.startswith(f"{case}[") and result_id.endswith("]"):
        return result_id[len(case) + 1 : -1]
    return result_id


def result_anchor(result_id: str, case: str) -> str:
    return f"result-{slug(short_name(result_id, case))}"


def change_address(
    change: Change, cases: Container[str], findings: Container[str], results: Container[str]
) -> str:
    """The nearest that the site has to it; empty for a change to a whole column."""
    if change.sweep:
        return finding_address(change.id) if change.id in findings else "sweep.html#swept"
    if change.case not in cases:
        return ""
    anchor = f"#{result_anchor(change.id, change.case)}" if change.id in results else ""
    return case_address(change.case) + anchor


def is_web_address(text: str) -> bool:
    return re.fullmatch(r"https?://[^\s<>\"]+", text) is not None
