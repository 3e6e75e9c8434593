"""One change, its kinds, and the pair of columns that it belongs to."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ampsuite.common.gpus import PROFILES
from ampsuite.results.formatting import counted
from ampsuite.results.gate.signatures import failure_of, has_grown, size_of
from ampsuite.results.history.problems import (
    GPU_UNSUPPORTED,
    Problem,
    broken_environment,
    is_profile,
    is_superseded,
    is_team_case,
    ran_something,
    run_problem,
    sweep_problem,
)
from ampsuite.results.history.sweeps import CurrentFinding, SweepHistory, sweep_history
from ampsuite.results.history.timeline import StoredRun
from ampsuite.results.records.schema import (
    ENVIRONMENT,
    OK_VERDICTS,
    REFERENCE_DOES_NOT_LEARN,
    Environment,
    Record,
    Result,
    Verdict,
)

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
class SpeedCoverage:
    """How far the speeds of two columns were compared. What differs is among the changes."""

    timed: int = 0  # workloads, each in one precision, that were timed in pairs
    why_not: str = ""  # if the two were not timed in pairs at all
    left_out: tuple[tuple[str, str], ...] = ()  # otherwise: each reason, with its workloads


@dataclass(frozen=True)
class EnvironmentDiff:
    name: str
    old: Environment | None
    new: Environment | None
    changes: list[Change]
    sources: list[StoredRun] = field(default_factory=list, compare=False, repr=False)
    speed: SpeedCoverage | None = None  # None: speed was not asked about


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


def changes(old: Record | None, new: Record) -> list[Change]:
    """What differs in `new`, findings first. With no `old`, what is wrong in `new` alone.

    A known bug that arrives (absent, then reproduced) is "regressed" and one that leaves is
    "vanished", both with `known` set. A broken environment, a run that was cut short and a
    narrower selection each give one change with an empty `id`, not one for every result that
    they lack. A record of `ampsuite ab` has no results, and so no changes.
    """
    if new.comparison:
        return []
    found = [as_change(each) for each in (run_problem(new), sweep_problem(new)) if each]
    if ran_something(new) and not broken_environment(new):
        found += differences(old, new)
        found += sweep_changes(sweep_history([old] if old else []), sweep_history([new]))
    return in_order(found)


def differences(old: Record | None, new: Record) -> list[Change]:
    """The changes to results. What is wrong with `new` as a whole is left to the caller."""
    if old is not None and ran_something(old):
        found = [*between(old, new), *_lacking(old, new), *_without_a_past(old, new)]
    else:
        found = [Change("not-compared", detail="there is no earlier run in which a case ran")]
        found += unexpected(new)
    told = {change.id for change in found if change.finding}
    unseen = {change.id: change for change in unchecked(new) if change.id not in told}
    return [*(change for change in found if change.id not in unseen), *unseen.values()]


def unexpected(record: Record) -> list[Change]:
    return [_change(None, r, record) for r in record.results if not r.ok and r.id != ENVIRONMENT]


def unchecked(record: Record) -> list[Change]:
    """The results of each of a team's cases that was skipped whole. Emulation may skip any."""
    ran = {result.case for result in record.results if result.verdict != "unsupported"}
    return [
        replace(_change(None, result, record), kind="unchecked")
        for result in ([] if is_profile(record.environment) else record.results)
        if result.case not in ran and is_team_case(result.case, record)
    ]


def missing(result: Result, team: bool = False) -> Change:
    emulated = result.evidence == "emulated"
    return Change("missing", result.id, result.case, result.verdict, emulated=emulated, team=team)


def between(old: Record, new: Record) -> Iterator[Change]:
    """The changes to the results that `new` has."""
    before = {result.id: result for result in old.results}
    other_release = old.environment.release != new.environment.release
    for result in new.results:
        earlier = before.get(result.id)
        if earlier is None:
            # A run that was narrowed or cut short does not show that a result is new.
            if not result.ok or not (old.partial or old.selection != new.selection):
                yield _change(None, result, new)
            continue
        differs = earlier.verdict != result.verdict or not result.ok
        if differs or (other_release and _breaks_differently(earlier, result)):
            yield _change(earlier, result, new)
        if moved := _moved(earlier, result):
            yield moved


def _lacking(old: Record, new: Record) -> list[Change]:
    present = {result.id for result in new.results} | set(new.too_slow)
    lacking = [r for r in old.results if r.id not in present and not is_superseded(r, new)]
    if not lacking or new.partial:
        return []
    if new.selection and new.selection != old.selection:
        detail = (
            f"the new side ran only `{new.selection}`, which leaves out {len(lacking):,} of the "
            f"old side's {counted(len(old.results), 'result')}; run the same cases on both"
        )
        return [Change("unchecked", detail=detail)]
    devices = {side.environment.device for side in (old, new)}
    if len(devices) == 2 and devices <= PROFILES.keys():  # a scenario may be about one GPU
        detail = f"only for the {old.environment.device}: {', '.join(r.id for r in lacking)}"
        return [Change("not-compared", detail=detail)]
    return [missing(result, is_team_case(result.case, old)) for result in lacking]


def _without_a_past(old: Record, new: Record) -> list[Change]:
    """What works now cannot have regressed. A known failure that the old side never ran can."""
    before = {result.id for result in old.results}
    extra = [result for result in new.results if result.id not in before]
    if not extra or old.selection in ("", new.selection):
        return []
    detail = f"the old side ran only `{old.selection}`, which leaves out {len(extra):,} of the new"
    detail += f" side's {counted(len(new.results), 'result')}"
    if failures := sum(result.verdict == "reproduced" for result in extra):
        detail += f", with {counted(failures, 'known failure')}; run the same cases on both"
    return [Change("unchecked" if failures else "not-compared", detail=detail)]


def _breaks_differently(old: Result, new: Result) -> bool:
    return (
        new.verdict == "reproduced"
        and old.expected != new.expected
        and failure_of(old) != failure_of(new)
    )


def _change(old: Result | None, new: Result, run: Record) -> Change:
    was = old.verdict if old else None
    kind = _kind(was, new.verdict)
    size = size_of(new) if new.verdict in ("regressed", "changed", "fix-broken") else ()
    if old and kind == "still-failing":
        if failure_of(old) != failure_of(new) or (size and has_grown(size_of(old), size)):
            kind = "changed"
        elif _was_never_judged(new):
            kind = "unchecked"
    detail = new.message
    if old and kind == "vanished":
        detail = f"was: {old.message}"
    elif old and kind == "changed":
        detail = f"{new.message} (was: {old.message})"
    known = new.ok and kind in ("regressed", "vanished", "changed")
    failure = "" if kind in ("vanished", "recovered") else failure_of(new)
    change = Change(kind, new.id, new.case, was, new.verdict, detail, known, _emulated(old, new))
    team = is_team_case(new.case, run)
    return replace(change, failure=failure, team=team, cause=new.cause, size=size)


def _was_never_judged(result: Result) -> bool:
    """It crashed, or had nothing to be compared with, so it says nothing about mixed precision."""
    lacks_reference = result.symptom == REFERENCE_DOES_NOT_LEARN and not result.raised
    return result.verdict in ("error", "fix-broken") or lacks_reference


def _kind(old: Verdict | None, new: Verdict) -> Kind:
    if new == "unsupported":
        return "unsupported" if old else "added"
    if new != "reproduced" and new != "absent":
        return "still-failing" if old == new else new
    if old is None:
        return "added"
    if old == "unsupported":
        return "supported"
    if old not in OK_VERDICTS:
        return "recovered"
    if old == new:
        return "changed"
    return "regressed" if new == "reproduced" else "vanished"


def _moved(old: Result, new: Result) -> Change | None:
    if old.facts == new.facts or not (old.facts and new.facts):
        return None
    facts, detail = moved_facts(old.facts, new.facts, old.facts.keys() | new.facts.keys())
    emulated = _emulated(old, new)
    return Change(
        "moved", new.id, new.case, old.verdict, new.verdict, detail, False, emulated, facts, detail
    )


def _emulated(old: Result | None, new: Result) -> bool:
    return any(result and result.evidence == "emulated" for result in (old, new))


FACTS = "sweep-facts"  # the id of the change that holds the facts that moved


def sweep_changes(
    old: SweepHistory | None, new: SweepHistory | None, *, same_release: bool = False
) -> list[Change]:
    if new is None:
        return [Change("not-compared", detail="only the old side has a sweep")] if old else []
    earlier = old.findings if old else {}
    # Another kind of processor shows other findings, with the same torch.
    alike = old if old and old.hardware == new.hardware else None
    found = [
        change
        for name, each in new.findings.items()
        if (change := _finding_change(earlier.get(name), each, alike))
    ]
    gone = {
        name: each.finding.detail
        for name, each in earlier.items()
        if alike and name not in new.findings and new.could_show(each)
    }
    for name, detail in (dict.fromkeys(new.gone, "a known finding") | gone).items():
        found.append(Change("gone", name, "", "reproduced", "absent", f"was: {detail}", sweep=True))
    if alike:
        found += _changed_sweep_facts(alike.first_facts if same_release else alike.facts, new.facts)
    if old and not alike:
        detail = f"the sweeps ran on {old.hardware} and on {new.hardware}"
        found.append(Change("not-compared", detail=detail))
    elif old and (lacking := sorted(old.whole.keys() ^ new.whole.keys())):
        detail = f"only one side swept {', '.join(lacking)} in full"
        found.append(Change("not-compared", detail=detail))
    return found


def changed_sweep_facts(swept: SweepHistory | None) -> list[Change]:
    """Facts that differ from the column's first sweep on this hardware."""
    return _changed_sweep_facts(swept.first_facts, swept.facts) if swept else []


def _finding_change(
    old: CurrentFinding | None, new: CurrentFinding, alike: SweepHistory | None
) -> Change | None:
    was: Verdict | None = None
    if old:
        was = _verdict(old)
    elif alike and alike.could_show(new):
        was = "absent"
    kind: Kind = "unreviewed" if new.status == "unreviewed" else "regressed"
    if new.status == "known" and was != "absent":
        return None
    if old and old.status == new.status == "new":
        kind = "still-failing" if _failure(old) == _failure(new) else "changed"
    finding = new.finding
    return Change(
        kind,
        finding.id,
        old=was,
        new=_verdict(new),
        detail=f"{finding.subject}: {finding.detail}",
        known=new.status == "known",
        emulated=finding.emulated,
        failure=_failure(new),
        sweep=True,
    )


def _verdict(standing: CurrentFinding) -> Verdict:
    return "regressed" if standing.status == "new" else "reproduced"


def _failure(standing: CurrentFinding) -> str:
    """The id names the root. One that spreads to another subject is another failure."""
    return ", ".join(sorted({standing.finding.subject, *standing.finding.also}))


def _changed_sweep_facts(old: dict[str, str], new: dict[str, str]) -> list[Change]:
    """A fact that one side lacks has not moved: that op or that mode was not swept there."""
    names = (name for name, fact in old.items() if new.get(name, fact) != fact)
    facts, detail = moved_facts(old, new, names)
    change = Change("moved", FACTS, detail=detail, facts=facts, failure=detail, sweep=True)
    return [change] if facts else []
