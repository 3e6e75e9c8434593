"""One change, its kinds, and the pair of columns that it belongs to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ampsuite.results.history.problems import GPU_UNSUPPORTED, Problem
from ampsuite.results.history.timeline import StoredRun
from ampsuite.results.records.model import ENVIRONMENT, Environment, Verdict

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
    "slower",
    "suspected",
    "faster",
    "unchecked",
    "unusable",
]

# In the order in which a reader should meet them.
_FINDINGS: dict[Kind, str] = {
    "regressed": "Regressed",
    "vanished": "Vanished",
    "changed": "Changed",
    "fix-broken": "The fix no longer works",
    "error": "Crashed or timed out",
    "slower": "Slower",
    "moved": "Moved by torch",
    "unsupported": "Newly unsupported",
    "missing": "Missing results",
    "unchecked": "Not checked",
    "incomplete": "Columns that did not report in full",
    "environment": "Environment errors, which say nothing about torch",
}
HEADINGS: dict[Kind, str] = {
    **_FINDINGS,
    "still-failing": "Failing as before",
    "suspected": "Suspected slowdowns",
    "unusable": "Releases that cannot use the GPU",
    "unreviewed": "Unreviewed: the sweep has no baseline for these",
    "gone": "Gone from the sweep",
    "recovered": "As expected again",
    "faster": "Faster",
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
    team: bool = False  # its case is a user's own
    cause: str | None = None
    size: tuple[float, ...] = ()  # how large the error or the slowdown is

    @property
    def finding(self) -> bool:
        """A team's case that fails on both sides cannot vouch for the move."""
        return self.kind in _FINDINGS or (self.kind == "still-failing" and self.team)


@dataclass(frozen=True)
class Speed:
    """How far the speeds of two columns were compared. What differs is among the changes."""

    timed: int = 0  # workloads, each in one precision, that were timed in pairs
    why_not: str = ""  # if the two were not timed in pairs at all
    left_out: tuple[tuple[str, str], ...] = ()  # otherwise: each reason, with its workloads


@dataclass(frozen=True)
class Column:
    name: str
    old: Environment | None
    new: Environment | None
    changes: list[Change]
    sources: list[StoredRun] = field(default_factory=list, compare=False, repr=False)
    speed: Speed | None = None  # None: speed was not asked about


def as_change(problem: Problem) -> Change:
    if problem.kind == "gpu-unsupported":  # an answer, so it has an id by which to accept it
        cause = GPU_UNSUPPORTED
        return Change("unsupported", ENVIRONMENT, detail=str(problem), failure=cause, cause=cause)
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
