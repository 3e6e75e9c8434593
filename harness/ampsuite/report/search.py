"""The data behind the search box: what `explain` knows, and the failures in these records."""

import json
from collections import defaultdict

from ampsuite.causes import CAUSES
from ampsuite.explain import for_browser
from ampsuite.explain.phrases import words
from ampsuite.records import Result
from ampsuite.records.timeline import Timeline
from ampsuite.records.torch_bugs import occurs
from ampsuite.report.addresses import case_address
from ampsuite.report.archive import KnownCase

_OF_A_CAUSE = ("id", "summary", "fix", "tell_apart", "case")
_FEWEST_WORDS, _MOST_WORDS = 4, 12


def search_script(columns: list[Timeline], cases: dict[str, KnownCase]) -> str:
    """A script and not JSON, since a page that is opened from disk cannot fetch."""
    messages: dict[str, set[str]] = defaultdict(set)
    for column in columns:
        for result in filter(occurs, column.results.values()):
            messages[result.case].add(_said(result)[:400])
    data = {
        "knowledge": for_browser(),
        "causes": [{key: getattr(cause, key) for key in _OF_A_CAUSE} for cause in CAUSES.values()],
        "cases": [
            {
                "id": case.id,
                "title": case.text.title,
                "address": case_address(case.id),
                "messages": sorted(set(filter(None, map(_opening, messages[case.id])))),
            }
            for _, case in sorted(cases.items())
        ],
    }
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return f"const SEARCH = {text};\n"


def _said(result: Result) -> str:
    """What a user would have seen. Older records hold it only inside their message."""
    return result.raised.text if result.raised else result.symptom or result.message


def _opening(message: str) -> str:
    """A message's first words, numbers aside; empty if they are too few to identify it."""
    found = [word for word in words(message).split() if not word.isdigit()]
    return " ".join(found[:_MOST_WORDS]) if len(found) >= _FEWEST_WORDS else ""
