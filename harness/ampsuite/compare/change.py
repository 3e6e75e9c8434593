"""One change, and its kinds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ampsuite.records import Verdict
from ampsuite.records.problems import Problem

Kind = Literal[
    "regressed",
    "vanished",
    "changed",
    "fix-broken",
    "error",
    "moved",
    "unsupported",
    "missing",
    "incomplete",
    "environment",
    "still-failing",
    "unreviewed",
    "gone",
    "recovered",
    "supported",
    "added",
    "not-compared",
]

# In the order in which a reader should meet them.
_FINDINGS: dict[Kind, str] = {
    "regressed": "Regressed",
    "vanished": "Vanished",
    "changed": "Changed",
    "fix-broken": "The fix no longer works",
    "error": "Crashed or timed out",
    "moved": "Moved by torch",
    "unsupported": "Newly unsupported",
    "missing": "Missing results",
    "incomplete": "Columns that did not report in full",
    "environment": "Environment errors, which say nothing about torch",
}
HEADINGS: dict[Kind, str] = {
    **_FINDINGS,
    "still-failing": "Failing as before",
    "unreviewed": "Unreviewed: the sweep has no baseline for these",
    "gone": "Gone from the sweep",
    "recovered": "As expected again",
    "supported": "Newly supported",
    "added": "New results",
    "not-compared": "Not compared",
}


@dataclass(frozen=True)
class Change:
    kind: Kind
    id: str = ""  # empty for a change to the whole column
    case: str = ""
    old: Verdict | None = None  # None: there was no such result
    new: Verdict | None = None
    detail: str = ""
    known: bool = False  # both results are ok: the cases record that these releases differ
    emulated: bool = False  # either result is
    facts: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)  # old, new
    failure: str = ""  # how it fails or what moved, free of measurements
    accepted: str = ""  # the reason for which a team has accepted it
    sweep: bool = False  # `id` is a finding of the sweep, and no case's result

    @property
    def finding(self) -> bool:
        return self.kind in _FINDINGS


def as_change(problem: Problem) -> Change:
    if problem.kind == "environment":
        return Change("environment", detail=problem.detail)
    return Change("incomplete", detail=str(problem))


def in_order(found: Iterable[Change]) -> list[Change]:
    order = list(HEADINGS)
    return sorted(found, key=lambda change: (order.index(change.kind), change.id))


def moved_facts(
    old: Mapping[str, str], new: Mapping[str, str], names: Iterable[str]
) -> tuple[dict[str, tuple[str | None, str | None]], str]:
    """Those of the named facts that differ, and the same in words."""
    facts = {n: (old.get(n), new.get(n)) for n in sorted(names) if old.get(n) != new.get(n)}
    words = (f"{name}: {a or 'none'} -> {b or 'none'}" for name, (a, b) in facts.items())
    return facts, "; ".join(words)
