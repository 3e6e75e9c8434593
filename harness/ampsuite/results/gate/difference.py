"""The changes between two records: two nights of one column, or two releases."""

from collections.abc import Iterator
from dataclasses import replace

from ampsuite.common.gpus import PROFILES
from ampsuite.results.gate.change import Change, Kind, as_change, in_order, moved_facts
from ampsuite.results.gate.sweeps import sweep_changes
from ampsuite.results.gate.wording import counted, failure_of, has_grown, size_of
from ampsuite.results.history.problems import (
    broken_environment,
    is_outlived,
    is_profile,
    is_team_case,
    ran_something,
    run_problem,
    sweep_problem,
)
from ampsuite.results.history.sweeps import swept_of
from ampsuite.results.records.model import ENVIRONMENT, OK_VERDICTS, Record, Result, Verdict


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
        found += sweep_changes(swept_of([old] if old else []), swept_of([new]))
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
    lacking = [r for r in old.results if r.id not in present and not is_outlived(r, new)]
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
    """It crashed, or had nothing to be held to, so it says nothing about mixed precision."""
    return result.verdict in ("error", "fix-broken") or "does not learn" in failure_of(result)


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
