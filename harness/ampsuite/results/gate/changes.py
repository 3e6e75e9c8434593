"""The kinds of change, and the changes between two sets of results or two sweeps.

This module only says what differs. `decision` says what that means for the answer.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ampsuite.common.gpus import PROFILES
from ampsuite.common.text import counted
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

FACTS = "sweep-facts"  # the id of the change that lists the sweep's changed facts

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

# The kinds that are findings, and then the others, in the order in which they are printed.
_FINDINGS: dict[Kind, str] = {
    "regressed": "Regressed",
    "vanished": "Fixed",
    "changed": "Fails differently",
    "fix-broken": "The fix no longer works",
    "error": "Crashed or timed out",
    "slower": "Slower",
    "moved": "Behaviour changed",
    "unsupported": "Newly unsupported",
    "missing": "Missing results",
    "unchecked": "Not checked",
    "incomplete": "Environments that did not report in full",
    "environment": "Environment errors, which say nothing about torch",
}
HEADINGS: dict[Kind, str] = {
    **_FINDINGS,
    "still-failing": "Failing as before",
    "suspected": "Suspected slowdowns",
    "unusable": "Releases that cannot use the GPU",
    "unreviewed": "Unreviewed: the sweep has no baseline for these",
    "gone": "No longer found by the sweep",
    "recovered": "As expected again",
    "faster": "Faster",
    "supported": "Newly supported",
    "added": "New results",
    "not-compared": "Not compared",
}


@dataclass(frozen=True)
class Change:
    """One difference between two environments, or one thing that is wrong with the newer."""

    kind: Kind
    id: str = ""  # empty for a change to the whole environment
    case: str = ""
    old: Verdict | None = None  # None: there was no such result
    new: Verdict | None = None
    detail: str = ""
    known: bool = False  # both results are ok: the cases record that these releases differ
    emulated: bool = False  # either result is
    facts: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)  # old, new
    failure: str = ""  # its signature, or the facts that changed
    accepted: str = ""  # the reason for which a team has accepted it
    sweep: bool = False  # `id` is a finding of the sweep, and no case's result
    team: bool = False  # its case is a user's own
    cause: str | None = None
    size: tuple[float, ...] = ()  # how large the error or the slowdown is

    @property
    def finding(self) -> bool:
        """Whether it makes `compare` exit 1 by default.

        That includes a team's case that fails on both sides, since it cannot show that a move is
        safe.
        """
        return self.kind in _FINDINGS or (self.kind == "still-failing" and self.team)


@dataclass(frozen=True)
class SpeedCoverage:
    """How much of the speed of two environments was compared."""

    timed: int = 0  # workloads, each in one precision, that were timed in pairs
    why_not: str = ""  # if the two were not timed in pairs at all
    left_out: tuple[tuple[str, str], ...] = ()  # each reason, with the workloads that it left out


@dataclass(frozen=True)
class EnvironmentDiff:
    """The changes from one environment to another. A side that did not report is None."""

    name: str
    old: Environment | None
    new: Environment | None
    changes: list[Change]
    sources: list[StoredRun] = field(default_factory=list, compare=False, repr=False)
    speed: SpeedCoverage | None = None  # None: speed was not asked about


def as_change(problem: Problem) -> Change:
    """A problem with a run, as a change."""
    if problem.kind == "gpu-unsupported":  # an answer, so it has an id by which to accept it
        cause = GPU_UNSUPPORTED
        return Change("unsupported", ENVIRONMENT, detail=str(problem), failure=cause, cause=cause)
    if problem.kind == "environment":
        return Change("environment", detail=problem.detail)
    return Change("incomplete", detail=str(problem))


def in_order(found: Iterable[Change]) -> list[Change]:
    order = list(HEADINGS)
    return sorted(found, key=lambda change: (order.index(change.kind), change.id))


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
        found = [*between(old, new), *_missing_results(old, new), *_never_run_before(old, new)]
    else:
        found = [Change("not-compared", detail="there is no earlier run in which a case ran")]
        found += unexpected(new)
    reported = {change.id for change in found if change.finding}
    unseen = {change.id: change for change in unchecked(new) if change.id not in reported}
    return [*(change for change in found if change.id not in unseen), *unseen.values()]


def unexpected(record: Record) -> list[Change]:
    """The results that are not as expected, whatever came before."""
    return [
        _result_change(None, r, record) for r in record.results if not r.ok and r.id != ENVIRONMENT
    ]


def unchecked(record: Record) -> list[Change]:
    """The results of each team's case that was skipped whole. Under emulation that is allowed."""
    ran = {result.case for result in record.results if result.verdict != "unsupported"}
    return [
        replace(_result_change(None, result, record), kind="unchecked")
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
                yield _result_change(None, result, new)
            continue
        differs = earlier.verdict != result.verdict or not result.ok
        if differs or (other_release and _breaks_differently(earlier, result)):
            yield _result_change(earlier, result, new)
        if change := _facts_change(earlier, result):
            yield change


def _missing_results(old: Record, new: Record) -> list[Change]:
    """The old side's results that the new side lacks. A narrower selection is one change."""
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


def _never_run_before(old: Record, new: Record) -> list[Change]:
    """Notes that the old side ran fewer cases.

    That is harmless if the others work now. A known failure among them could be a regression.
    """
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
    """Whether a known failure takes another shape on the new release, as its case records."""
    return (
        new.verdict == "reproduced"
        and old.expected != new.expected
        and failure_of(old) != failure_of(new)
    )


def _result_change(old: Result | None, new: Result, run: Record) -> Change:
    """The change between two results of one id. `run` holds the new one."""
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
    return Change(
        kind,
        new.id,
        new.case,
        was,
        new.verdict,
        detail,
        known=new.ok and kind in ("regressed", "vanished", "changed"),
        emulated=_emulated(old, new),
        failure="" if kind in ("vanished", "recovered") else failure_of(new),
        team=is_team_case(new.case, run),
        cause=new.cause,
        size=size,
    )


def _was_never_judged(result: Result) -> bool:
    """It crashed, or had nothing to be compared with, so it says nothing about mixed precision."""
    lacks_reference = result.symptom == REFERENCE_DOES_NOT_LEARN and not result.raised
    return result.verdict in ("error", "fix-broken") or lacks_reference


def _kind(old: Verdict | None, new: Verdict) -> Kind:
    """The kind for two verdicts. Equal ones are given only if the result differs."""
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


def _facts_change(old: Result, new: Result) -> Change | None:
    """A result without facts did not get far enough to have any, which is no change in them."""
    if old.facts == new.facts or not (old.facts and new.facts):
        return None
    change = _changed_facts(new.id, old.facts, new.facts, old.facts.keys() | new.facts.keys())
    return replace(
        change, case=new.case, old=old.verdict, new=new.verdict, emulated=_emulated(old, new)
    )


def _emulated(old: Result | None, new: Result) -> bool:
    return any(result and result.evidence == "emulated" for result in (old, new))


def sweep_changes(
    old: SweepHistory | None, new: SweepHistory | None, *, same_release: bool = False
) -> list[Change]:
    """The findings and facts that are new, different or gone between two sweeps."""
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
        found += _sweep_facts_change(alike.first_facts if same_release else alike.facts, new.facts)
    if old and not alike:
        detail = f"the sweeps ran on {old.hardware} and on {new.hardware}"
        found.append(Change("not-compared", detail=detail))
    elif old and (lacking := sorted(old.whole.keys() ^ new.whole.keys())):
        detail = f"only one side swept {', '.join(lacking)} in full"
        found.append(Change("not-compared", detail=detail))
    return found


def changed_sweep_facts(sweeps: SweepHistory | None) -> list[Change]:
    """The facts that differ from the environment's first sweep on this hardware."""
    return _sweep_facts_change(sweeps.first_facts, sweeps.facts) if sweeps else []


def _finding_change(
    old: CurrentFinding | None, new: CurrentFinding, alike: SweepHistory | None
) -> Change | None:
    """None for a known finding, unless the old side could have shown it and did not.

    `alike` is the old side's sweeps, if they ran on the same kind of hardware.
    """
    was: Verdict | None = None
    if old:
        was = _finding_verdict(old)
    elif alike and alike.could_show(new):
        was = "absent"
    kind: Kind = "unreviewed" if new.status == "unreviewed" else "regressed"
    if new.status == "known" and was != "absent":
        return None
    if old and old.status == new.status == "new":
        kind = "still-failing" if _finding_signature(old) == _finding_signature(new) else "changed"
    finding = new.finding
    return Change(
        kind,
        finding.id,
        old=was,
        new=_finding_verdict(new),
        detail=f"{finding.subject}: {finding.detail}",
        known=new.status == "known",
        emulated=finding.emulated,
        failure=_finding_signature(new),
        sweep=True,
    )


def _finding_verdict(current: CurrentFinding) -> Verdict:
    return "regressed" if current.status == "new" else "reproduced"


def _finding_signature(current: CurrentFinding) -> str:
    """Its subjects. The id names the bug, and one that spreads further is another failure."""
    return ", ".join(sorted({current.finding.subject, *current.finding.also}))


def _sweep_facts_change(old: dict[str, str], new: dict[str, str]) -> list[Change]:
    """A fact that one side lacks has not changed: that op or that mode was not swept there."""
    change = _changed_facts(FACTS, old, new, old.keys() & new.keys())
    return [replace(change, sweep=True)] if change.facts else []


def _changed_facts(
    change_id: str, old: Mapping[str, str], new: Mapping[str, str], names: Iterable[str]
) -> Change:
    """A change that lists those of the named facts that differ."""
    changed = sorted(name for name in names if old.get(name) != new.get(name))
    facts = {name: (old.get(name), new.get(name)) for name in changed}
    text = "; ".join(f"{name}: {a or 'none'} -> {b or 'none'}" for name, (a, b) in facts.items())
    return Change("moved", change_id, detail=text, facts=facts, failure=text)
