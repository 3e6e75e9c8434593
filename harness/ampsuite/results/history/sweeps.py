"""One environment's sweeps in order, and the findings that they add up to."""

from dataclasses import dataclass, replace
from typing import Literal

from ampsuite.results.baselines.known_findings import ExpectedFindings
from ampsuite.results.history.problems import Problem, sweep_problem
from ampsuite.results.records.schema import Record, Sweep, SweepFinding, fact_key

Status = Literal["new", "unreviewed", "known"]


@dataclass(frozen=True)
class CurrentFinding:
    """A finding, how it relates to the baselines, and the run that last showed it."""

    finding: SweepFinding
    status: Status
    source: Record


class SweepHistory:
    """A finding is current until a full sweep of its mode no longer shows it."""

    def __init__(self, records: list[Record]) -> None:
        """Records that hold a sweep, oldest first."""
        self.findings: dict[str, CurrentFinding] = {}
        self.hardware = ""
        self.whole: dict[str, Record] = {}  # by mode, the last full sweep on this hardware
        self.gone: set[str] = set()  # in the baseline, and not found
        self.facts: dict[str, str] = {}
        self._records = records
        self._first_facts: dict[str, tuple[dict[str, str], Record]] = {}  # by hardware
        # By hardware, release and mode: the last full sweep that showed nothing more than before.
        self._past: dict[tuple[str, str, str], Record] = {}
        self._unfinished: list[tuple[Sweep, Record]] = []  # with problems, and not yet redone
        for record in records:
            self._apply(_with_todays_baselines(record), record)

    @property
    def first_facts(self) -> dict[str, str]:
        """Each fact as it was first seen on the present hardware."""
        return self._first_facts[self.hardware][0]

    @property
    def problems(self) -> list[Problem]:
        return list(filter(None, (sweep_problem(record) for _, record in self._unfinished)))

    @property
    def current_runs(self) -> list[Record]:
        """The last full sweep of each mode, and the latest sweep."""
        wanted = {*map(id, self.whole.values()), id(self._records[-1])}
        return [record for record in self._records if id(record) in wanted]

    @property
    def needed_runs(self) -> list[Record]:
        """The runs without which this history would read differently."""
        first_facts, first = self._first_facts[self.hardware]
        facts_changed = any(first_facts[name] != fact for name, fact in self.facts.items())
        return [
            *(each.source for each in self.findings.values()),
            *(record for _, record in self._unfinished),
            *self.current_runs,
            *self._past.values(),
            *([first] if facts_changed else []),
        ]

    def could_show(self, other: CurrentFinding) -> bool:
        """Whether a finding from another environment would have been found here too.

        Not if its mode was not swept in full, or if this release lacks its transform or all its
        subjects. A subject is taken to be lacking if only the other side has a fact about it.
        """
        finding, sweep = other.finding, other.source.sweep
        assert sweep is not None
        own = self.whole[finding.mode].sweep if finding.mode in self.whole else None
        if own is None or (own.ways and sweep.way_of(finding) not in ["", *own.ways]):
            return False
        keys = (fact_key(name, finding.emulated) for name in (finding.subject, *finding.also))
        is_lacking = all(key in sweep.facts and key not in self.facts for key in keys)
        return not (is_lacking and "eager" in self.whole)

    def _not_seen_before(
        self, sweep: Sweep, record: Record, whole: list[str]
    ) -> list[SweepFinding]:
        """The findings that this environment's own earlier sweep did not show.

        Hardware with no baseline of its own borrows the others', which may list bugs that it never
        had. So it is also compared with its own past. `whole` are the modes swept in full.
        """
        new = []
        for mode in sweep.modes:
            key = sweep.hardware, record.environment.release, mode
            if _has_own_baseline(sweep, mode):
                self._past.pop(key, None)
                continue
            past = self._past[key].sweep if key in self._past else None
            before = _subjects(past or sweep)
            more = {name for name, _ in _subjects(sweep) - before}
            found = [each for each in sweep.findings if each.mode == mode and each.id in more]
            # A newer ampsuite may have more transforms, and has the baselines for them.
            if past and past.ways:
                found = [f for f in found if not f.known or sweep.way_of(f) in past.ways]
            if mode in whole and not found:
                self._past[key] = record
            new += found
        return new

    @staticmethod
    def _is_unresolved(current: CurrentFinding, sweep: Sweep) -> bool:
        """Whether a new finding came from other hardware, and this has no baseline to clear it."""
        assert current.source.sweep is not None
        is_elsewhere = current.source.sweep.hardware != sweep.hardware
        return is_elsewhere and not _has_own_baseline(sweep, current.finding.mode)

    def _apply(self, sweep: Sweep, record: Record) -> None:
        """Updates the current findings and facts with the next sweep."""
        whole = [] if sweep.selection or sweep.problems else sweep.modes
        if sweep.hardware != self.hardware:
            # Processors differ in what they show, so only what was a regression carries over.
            self.findings = {n: each for n, each in self.findings.items() if each.status == "new"}
            self.hardware, self.whole, self.gone, self.facts = sweep.hardware, {}, set(), {}
        self.findings = {
            name: each
            for name, each in self.findings.items()
            if each.finding.mode not in whole
            or (each.status == "new" and self._is_unresolved(each, sweep))
        }
        new = self._not_seen_before(sweep, record, whole)
        for finding in sweep.findings:
            status = "new" if finding in new else _status(finding, sweep)
            current = CurrentFinding(finding, status, record)
            if current.status != "unreviewed" or finding.id not in self.findings:
                self.findings[finding.id] = current
        self.whole |= dict.fromkeys(whole, record)
        earlier = {name for name in self.gone if name.partition("-")[0] not in whole}
        self.gone = (earlier | {*sweep.gone}) - self.findings.keys()
        self.facts |= sweep.facts
        facts, first = self._first_facts.get(sweep.hardware, ({}, record))
        self._first_facts[sweep.hardware] = sweep.facts | facts, first
        self._unfinished = [
            (old, its_record)
            for old, its_record in self._unfinished
            if not (set(old.modes) <= set(sweep.modes) and sweep.selection in ("", old.selection))
        ]
        if sweep.problems:
            self._unfinished.append((sweep, record))


def sweep_history(records: list[Record]) -> SweepHistory | None:
    """None if no record has a sweep."""
    with_a_sweep = [record for record in records if record.sweep]
    return SweepHistory(with_a_sweep) if with_a_sweep else None


def _status(finding: SweepFinding, sweep: Sweep) -> Status:
    if finding.known:
        return "known"
    return "new" if finding.mode in sweep.baselines else "unreviewed"


def _has_own_baseline(sweep: Sweep, mode: str) -> bool:
    return mode in sweep.baselines and mode not in sweep.borrowed


def _subjects(sweep: Sweep) -> set[tuple[str, str]]:
    """Each finding's id with each of its subjects, so that a bug that spreads counts as new."""
    return {(each.id, name) for each in sweep.findings for name in (each.subject, *each.also)}


def _with_todays_baselines(record: Record) -> Sweep:
    """A sweep that had no baseline when it ran is judged against those that exist now."""
    sweep = record.sweep
    assert sweep is not None
    if sweep.baselines:
        return sweep
    judged = ExpectedFindings(sweep.hardware, record.environment.release).judge(sweep)
    # The record's own scripts stay, since they are the ones that ran.
    pairs = zip(sweep.findings, judged.findings, strict=True)
    return replace(
        judged, findings=[replace(own, known=own.known or now.known) for own, now in pairs]
    )
