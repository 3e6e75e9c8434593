"""From the two sides that a user names to a list of diffs.

A side is a record, a folder, or a release that is looked up among stored records. Each side is
merged into timelines, the timelines are paired, and each pair is compared.
"""

import functools
import operator
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path

from ampsuite.common.gpus import CUDA_RULES
from ampsuite.common.paths import case_files, case_id, is_built_in
from ampsuite.common.releases import CHANNELS, last_with_kernels, release_name, release_order
from ampsuite.common.settings import load_settings
from ampsuite.common.text import counted
from ampsuite.errors import UserError
from ampsuite.results.gate.changes import (
    Change,
    EnvironmentDiff,
    SpeedCoverage,
    as_change,
    differences,
    in_order,
    sweep_changes,
)
from ampsuite.results.gate.decision import outstanding
from ampsuite.results.gate.speed import speed_between
from ampsuite.results.history.merge import (
    SHIPPED_FOLDER,
    History,
    build_timelines,
    with_identified_gpu,
)
from ampsuite.results.history.paired_ratios import PairedTimings
from ampsuite.results.history.problems import (
    GPU_UNSUPPORTED,
    Problem,
    is_profile,
    is_team_case,
    lacks_kernels,
)
from ampsuite.results.history.timeline import StoredRun, Timeline, hardware_of
from ampsuite.results.records.schema import ENVIRONMENT, Environment, Record, Result

# Problems of a run that ended early. The results of earlier runs are still current.
_INTERRUPTED = ("environment", "gpu-unsupported", "nothing-ran", "cut-short")

# Of a result: all but its measurements, and its facts, which are not hashable.
_COMPARED_FIELDS = operator.attrgetter(
    *{field.name for field in fields(Result)} - {"curves", "notes", "seconds", "facts"}
)


def compare_sides(old: str, new: str, reports: Path) -> tuple[list[EnvironmentDiff], list[Problem]]:
    """The diffs, and the files that could not be read. A release is looked up in `reports`."""
    stored = History()
    if not (_is_records(old) and _is_records(new)):
        folders = [reports / name for name in ("runs", "ab", SHIPPED_FOLDER)]
        folders = list(filter(os.path.lexists, folders)) if reports.name != SHIPPED_FOLDER else []
        for folder in folders or [reports]:
            stored.read(folder)
    names = {entry.record.environment.channel for entry in stored.entries}
    looked_up = [side for side in (old, new) if _is_stored(side, names)]
    problems, sides, entries = list(stored.problems), [], list(stored.entries)
    for side in (old, new):
        if side in looked_up:
            sides.append(_look_up(side, stored, reports))
            continue
        given = History()
        given.read(Path(side))
        if not (timelines := given.timelines()):
            complaints = "\n".join(problem.detail for problem in given.problems)
            raise UserError(complaints or f"{side} holds no run of the cases, only `ab` records")
        problems += given.problems
        entries += given.entries
        sides.append(timelines)
    if old in looked_up:
        sides[0] = relevant_timelines(sides[0], sides[1])
    if new in looked_up:
        sides[1] = relevant_timelines(sides[1], sides[0])
    problems = list(dict.fromkeys(problems))
    pair = functools.partial(compare_pair, timings=PairedTimings(entries))
    compared = require_cases(compare_timelines(sides[0], sides[1], pair), team_cases())
    return [*compared, *map(problem_diff, problems)], problems


def team_cases() -> list[str]:
    """The cases in the folders that the project's settings name. A move has to answer for each."""
    return [case_id(path) for path in case_files(load_settings().cases) if not is_built_in(path)]


def hardware_name(timeline: Timeline) -> str:
    """What follows the `@` in a side such as `2.4.1@v100`."""
    environment = timeline.environment
    return hardware_of(replace(environment, gpu=None) if timeline.is_profile else environment)


def _is_records(side: str) -> bool:
    """Whether the side is a path to records.

    A Python environment holds none. Its folder's name may be that of a side, after `matrix
    --python`.
    """
    is_environment = any(os.path.lexists(f"{side}/{name}") for name in ("pyvenv.cfg", "conda-meta"))
    return os.path.lexists(side) and not is_environment


def _is_stored(side: str, names: Collection[str | None]) -> bool:
    """A release, a channel, or the name of an environment that `matrix --python` ran."""
    name = side.partition("@")[0]
    version = re.fullmatch(r"v?\d+\.\d+(\.\d[\w.+-]*)?", name) and not side.endswith(".json")
    return bool(name in CHANNELS or name in names or version) and not _is_records(side)


def _look_up(side: str, stored: History, reports: Path) -> list[Timeline]:
    """The stored timelines that a side such as `2.4` or `2.4@v100` names."""
    release, on_one, hardware = side.partition("@")
    is_channel = any(entry.record.environment.channel == release for entry in stored.entries)
    name = release if is_channel else release_name(release)
    found = build_timelines(e for e in stored.entries if is_named(e.record.environment, name))
    if not found:
        hint = f"{reports} holds no run of torch {name}; `ampsuite matrix --torch {name}` makes one"
        raise UserError("\n".join([hint, *(problem.detail for problem in stored.problems)]))
    chosen = [c for c in found if not on_one or hardware_name(c).lower() == hardware.lower()]
    if not chosen:
        ran = ", ".join(dict.fromkeys(map(hardware_name, found)))
        raise UserError(f"torch {name} has no run on {hardware!r}; it ran on {ran}")
    return chosen


def is_named(environment: Environment, name: str) -> bool:
    """Versions are compared as versions: `nv24.08` and `nv24.8` are the same build."""
    spellings = environment.release_or_channel, environment.torch
    if name in spellings or not name[:1].isdigit():
        return name in spellings
    return any(release_order(each)[:2] == release_order(name)[:2] for each in spellings)


def relevant_timelines(side: list[Timeline], other: list[Timeline]) -> list[Timeline]:
    """Drops the shipped timelines of hardware on which the user did not run the other side."""
    ran = {timeline.environment.hardware for timeline in other if not timeline.is_shipped}
    if not ran:
        return side
    return [c for c in side if not c.is_shipped or c.environment.hardware in ran] or side


def environment_name(environment: Environment) -> str:
    return f"torch {_version(environment)} on {hardware_of(environment)}"


def compare_timelines(
    old: Sequence[Timeline], new: Sequence[Timeline], pair: Callable[..., EnvironmentDiff]
) -> list[EnvironmentDiff]:
    """Pairs the environments of two sides, and compares each pair.

    They are paired by release and hardware. If each side is one release, that is a move, and they
    are paired by hardware alone. Two single environments are always paired. `pair` is
    `compare_pair` with its timings, or a caller's cached version of that.
    """
    if len(old) == len(new) == 1:
        return [pair(old[0], new[0])]
    releases = [{timeline.release for timeline in side} for side in (old, new)]
    is_move = len(releases[0]) == len(releases[1]) == 1 and releases[0] != releases[1]
    pairs = [(closest(timeline, old, any_release=is_move), timeline) for timeline in new]
    matched = {earlier for earlier, _ in pairs}
    really_ran = any(earlier and later.results and not later.is_profile for earlier, later in pairs)

    def is_optional(timeline: Timeline) -> bool:
        """It adds to the answer where both sides have it, and the user did not ask about it."""
        unasked = timeline.is_shipped or timeline.environment.device == CUDA_RULES
        return is_move and really_ran and unasked

    diffs = []
    for earlier, later in pairs:
        diff = pair(earlier, later, needs_old=is_move and not is_optional(later))
        diffs.append(_without_blocking_gaps(diff) if is_optional(later) else diff)
    for timeline in old:
        if timeline in matched or with_identified_gpu(timeline, new):
            continue
        # A release's builds have other names in the next one, so none of them is expected there.
        if is_move and (same := closest(timeline, new, any_release=True)):
            diffs.append(pair(timeline, same))
        elif is_optional(timeline) or timeline.unusable:
            only_old = Change("not-compared", detail="the new release has no run on this hardware")
            diffs.append(replace(unreported(timeline), changes=[only_old]))
        else:
            diffs.append(unreported(timeline))
    return sorted(diffs, key=_reading_order)


def _without_blocking_gaps(diff: EnvironmentDiff) -> EnvironmentDiff:
    """If one side of an optional environment ran fewer cases, that does not block."""
    changes = [
        replace(c, kind="not-compared") if c.kind == "unchecked" and not c.id else c
        for c in diff.changes
    ]
    return replace(diff, changes=in_order(changes))


def require_cases(
    diffs: Sequence[EnvironmentDiff], cases: Collection[str]
) -> list[EnvironmentDiff]:
    """Adds an `unchecked` change for each of these cases that real hardware has not run."""

    def never_run(diff: EnvironmentDiff) -> list[Change]:
        new = diff.new
        if not cases or new is None or is_profile(new):
            return []
        records = (entry.record for entry in diff.sources)
        runs = [run for run in records if _same_environment(run.environment, new)]
        reported = {each.case for run in runs for each in run.results}
        if reported <= {ENVIRONMENT}:  # which is a change already
            return []
        reported |= {change.case for change in diff.changes if change.kind == "missing"}
        detail = "it is among the project's cases, and the new side has not run it"
        return [
            Change("unchecked", c, c, detail=detail, team=True) for c in cases if c not in reported
        ]

    return [replace(each, changes=in_order([*each.changes, *never_run(each)])) for each in diffs]


def _same_environment(a: Environment, b: Environment) -> bool:
    return (a.channel or a.torch, hardware_of(a)) == (b.channel or b.torch, hardware_of(b))


def closest(
    timeline: Timeline, others: Iterable[Timeline], *, any_release: bool = False
) -> Timeline | None:
    """Of the others on the same hardware, the one whose runner and build are most alike."""
    mine = timeline.environment

    def likeness(other: Timeline) -> tuple[bool, ...]:
        its = other.environment
        builds = [environment.torch.partition("+")[2] for environment in (mine, its)]
        same_kind = (builds[0] == "cpu") == (builds[1] == "cpu")
        return its.runner == mine.runner, builds[0] == builds[1], same_kind

    candidates = [
        other
        for other in others
        if other.environment.hardware == mine.hardware
        and (any_release or other.release == timeline.release)
        and len({mine.runner, other.environment.runner} - {None}) < 2
    ]
    return max(candidates, key=likeness, default=None)


def compare_pair(
    old: Timeline | None,
    new: Timeline,
    *,
    needs_old: bool = False,
    timings: PairedTimings | None = None,
) -> EnvironmentDiff:
    """The diff of two timelines. Without `timings`, speed is left out.

    `needs_old` is for a move between releases, which has no answer unless both ran. One
    environment's first night has no old side, and needs none.
    """
    found = _changes(old, new, needs_old)
    if timings is None:
        return diff_of(old, new, in_order(found), None)
    if not (old and old.results and new.results):
        return diff_of(old, new, in_order(found), SpeedCoverage(why_not="only one side ran"))
    changes, speed, used = speed_between(old, new, timings)
    return diff_of(old, new, in_order(found + changes), speed, used)


def diff_of(
    old: Timeline | None,
    new: Timeline,
    changes: list[Change],
    speed: SpeedCoverage | None,
    timings: Sequence[StoredRun] = (),
) -> EnvironmentDiff:
    """Wraps changes in a diff, with its name and the records that it rests on."""
    sources = [*(entry for side in (old, new) if side for entry in _needed_runs(side)), *timings]
    environments = old.environment if old else None, new.environment
    return EnvironmentDiff(
        _diff_name(old, new), *environments, changes, list(dict.fromkeys(sources)), speed
    )


def comparison_key(timeline: Timeline) -> Hashable:
    """Equal for timelines that compare alike, whatever their release, so a caller can cache.

    It holds all that `_changes` reads. Only GPU profiles are ever equal, and most of them are.
    """
    if not timeline.is_gpu_profile or timeline.sweeps:
        return timeline
    run = timeline.current
    results = tuple(
        tuple((_COMPARED_FIELDS(result), *result.facts.items()) for result in each)
        for each in (run.results, timeline.baseline.results, timeline.lost.values())
    )
    extent = run.partial, run.selection, run.too_slow, bool(timeline.results)
    return results, repr((extent, run.throughput, timeline.problems))


def _changes(old: Timeline | None, new: Timeline, needs_old: bool) -> list[Change]:
    """All that differs but speed, and all that is wrong with either side."""
    if new.unusable:
        reason = Change("unusable", detail=new.unusable)
        return [_gpu_lost(new, new.unusable) if old and old.results else reason]
    same_release = old is not None and old.release == new.release
    found = sweep_changes(old.sweeps if old else None, new.sweeps, same_release=same_release)
    if new.results:
        found += differences(_old_results(old, new) if old else None, new.current)
    # What is wrong with the new side is wrong whatever the old side says.
    reported = {(c.id, c.kind == "moved") for c in found if c.finding or c.kind == "still-failing"}
    found += [
        change
        for change in outstanding(new)
        if not change.id or (change.id, change.kind == "moved") not in reported
        if same_release or not change.case or not _is_retired(change.id, old, new)
    ]
    if old and new.results and not new.is_profile:
        found += _left_out(old, new, {change.id for change in found if change.finding})
    if old and not same_release:
        found = _merge_kernel_changes(found, old, new)
        answered = bool(old.results) and not old.current.partial
        found += [
            Change("incomplete", detail=f"on the old side, {problem}")
            for problem in old.problems
            if not answered or problem.kind not in _INTERRUPTED
        ]
    elif needs_old and not old:
        found.append(Change("incomplete", detail="the old release has no run on this hardware"))
    return found


def _merge_kernel_changes(found: list[Change], old: Timeline, new: Timeline) -> list[Change]:
    """A profile skips every scenario if the wheel has no kernels for it. That is one change."""
    if lacks_kernels(old.environment):
        rest = [c for c in found if c.kind != "supported"]
        gained = Change("supported", detail="the wheel has kernels for it")
        return found if rest == found else [*rest, gained]
    skipped = [c for c in found if (c.kind, c.cause) == ("unsupported", GPU_UNSUPPORTED)]
    if not (skipped and lacks_kernels(new.environment)):
        return found
    lost = replace(_gpu_lost(new, skipped[0].detail), emulated=True)
    return [lost, *(change for change in found if change not in skipped)]


def _gpu_lost(new: Timeline, reason: str) -> Change:
    """The old side could use the GPU and the new one cannot. That is an answer, and it is No."""
    gpu, detail = new.environment.gpu, reason.rstrip(".")
    capability = tuple(map(int, re.findall(r"\d+", gpu.capability))) if gpu else ()
    if gpu and gpu.kernels is False and capability and (last := last_with_kernels(capability)):
        detail += f". The last release whose wheel on PyPI has kernels for it is {last}"
    else:
        detail += ". The old side could use it"
    return replace(as_change(Problem("gpu-unsupported")), detail=f"{detail}.")


def _left_out(old: Timeline, new: Timeline, reported: Collection[str]) -> Iterator[Change]:
    """Notes on what was not compared. They do not block, and they qualify a Yes."""
    run = new.current
    for r in run.results:
        if r.verdict == "unsupported" and r.id not in reported and is_team_case(r.case, run):
            was = old.results[r.id].verdict if r.id in old.results else None
            yield Change("not-compared", r.id, r.case, was, r.verdict, r.message, team=True)
    if old.release == new.release:
        return
    if run.selection and run.selection == old.current.selection:
        yield Change("not-compared", detail=f"both sides ran only `{run.selection}`")
    if slow := old.results.keys() & set(run.too_slow):
        detail = f"the new side needs --slow for {counted(len(slow), 'result')} of the old side's"
        yield Change("not-compared", detail=detail)


def unreported(old: Timeline) -> EnvironmentDiff:
    """The diff of an environment that the new side should have, and lacks."""
    changes = [as_change(Problem("silent"))]
    return EnvironmentDiff(
        environment_name(old.environment), old.environment, None, changes, _needed_runs(old)
    )


def problem_diff(problem: Problem) -> EnvironmentDiff:
    """A problem that belongs to no environment, as a diff with no sides."""
    return EnvironmentDiff(problem.subject, None, None, [as_change(problem)])


def _is_retired(name: str, old: Timeline | None, new: Timeline) -> bool:
    """A result that was fine, and that neither release runs any more, says nothing of a move."""
    return old is not None and all(
        name not in side.results and (name not in side.lost or side.lost[name].ok)
        for side in (old, new)
    )


def _old_results(old: Timeline, new: Timeline) -> Record:
    """What the new side is compared with.

    A result's last answer counts, so an old run that was broken or narrowed hides no regression.
    """
    if old.release == new.release:
        return old.baseline
    results = [
        r for r in old.last_known.results if r.id in old.results or not _is_retired(r.id, old, new)
    ]
    return replace(old.last_known, results=results)


def _needed_runs(timeline: Timeline) -> list[StoredRun]:
    return [entry for entry in timeline.entries if entry in timeline.needed_runs]


def _reading_order(diff: EnvironmentDiff) -> tuple[object, ...]:
    environment = diff.new or diff.old
    assert environment is not None
    release = release_order(environment.release_or_channel)
    return release, environment.device != "cpu", hardware_of(environment), environment.torch


def _version(environment: Environment) -> str:
    if environment.channel in (None, environment.torch):
        return environment.torch
    return f"{environment.channel} ({environment.torch})"


def _diff_name(old: Timeline | None, new: Timeline) -> str:
    """Such as "torch 2.4.1 -> 2.5.1 on cpu". It names the old side only where that differs."""
    name = environment_name(new.environment)
    if not old or (old.release == new.release and not new.results):
        return name
    if old.hardware != new.hardware:
        return f"{environment_name(old.environment)} -> {name}"
    if old.environment.torch != new.environment.torch:
        return f"torch {_version(old.environment)} -> {_version(new.environment)} on {new.hardware}"
    return name
