"""What one column's sweeps add up to. A finding stands until a full sweep lacks it."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

from ampsuite.results.baselines import known_findings
from ampsuite.results.baselines.known_findings import ExpectedFindings
from ampsuite.results.history.problems import Problem, sweep_problem
from ampsuite.results.records.schema import Record, Sweep, SweepFinding, fact_key

Status = Literal["new", "unreviewed", "known"]

baselines = functools.cache(known_findings.baselines)


@dataclass(frozen=True)
class CurrentFinding:
    finding: SweepFinding
    status: Status
    source: Record


class SweepHistory:
    def __init__(self, records: list[Record]) -> None:
        """Records that hold a sweep, oldest first."""
        self.findings: dict[str, CurrentFinding] = {}
        self.hardware = ""
        self.whole: dict[str, Record] = {}  # the modes that were swept in full on this hardware
        self.gone: set[str] = set()  # in the baseline, and not found
        self.facts: dict[str, str] = {}
        self._records = records
        self._first_facts: dict[str, tuple[dict[str, str], Record]] = {}  # by hardware
        # By hardware, release and mode: the last full sweep that showed nothing more than before.
        self._past: dict[tuple[str, str, str], Record] = {}
        self._unfinished: list[tuple[Sweep, Record]] = []
        for record in records:
            self._lay(_reviewed_since(record), record)

    @property
    def first_facts(self) -> dict[str, str]:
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
        """The runs without which this would read differently."""
        first_facts, first = self._first_facts[self.hardware]
        moved = any(first_facts[name] != fact for name, fact in self.facts.items())
        return [
            *(each.source for each in self.findings.values()),
            *(record for _, record in self._unfinished),
            *self.current_runs,
            *self._past.values(),
            *[first] * moved,
        ]

    def could_show(self, other: CurrentFinding) -> bool:
        """Not if this release lacks the way, or the subjects: those with a fact only there."""
        finding, sweep = other.finding, other.source.sweep
        assert sweep is not None
        own = self.whole[finding.mode].sweep if finding.mode in self.whole else None
        if own is None or (own.ways and sweep.way_of(finding) not in ["", *own.ways]):
            return False
        keys = (fact_key(name, finding.emulated) for name in (finding.subject, *finding.also))
        is_lacking = all(key in sweep.facts and key not in self.facts for key in keys)
        return not (is_lacking and "eager" in self.whole)

    def _arrived(self, sweep: Sweep, record: Record, whole: list[str]) -> list[SweepFinding]:
        """Without a baseline of its own, a column is also held to what it showed before."""
        arrived = []
        for mode in sweep.modes:
            key = sweep.hardware, record.environment.release, mode
            if _has_own_baseline(sweep, mode):
                self._past.pop(key, None)
                continue
            past = self._past[key].sweep if key in self._past else None
            before = _subjects(past or sweep)
            more = {name for name, _ in _subjects(sweep) - before}
            found = [each for each in sweep.findings if each.mode == mode and each.id in more]
            # A newer ampsuite may sweep in more ways, and has the baselines for them.
            if past and past.ways:
                found = [f for f in found if not f.known or sweep.way_of(f) in past.ways]
            if mode in whole and not found:
                self._past[key] = record
            arrived += found
        return arrived

    @staticmethod
    def _is_unanswered(standing: CurrentFinding, sweep: Sweep) -> bool:
        """Whether it was new on other hardware, and this has no baseline of its own to clear it."""
        assert standing.source.sweep is not None
        is_elsewhere = standing.source.sweep.hardware != sweep.hardware
        return is_elsewhere and not _has_own_baseline(sweep, standing.finding.mode)

    def _lay(self, sweep: Sweep, record: Record) -> None:
        whole = [] if sweep.selection or sweep.problems else sweep.modes
        if sweep.hardware != self.hardware:
            # Processors differ in what they show, so only what was a regression carries over.
            self.findings = {n: each for n, each in self.findings.items() if each.status == "new"}
            self.hardware, self.whole, self.gone, self.facts = sweep.hardware, {}, set(), {}
        self.findings = {
            name: each
            for name, each in self.findings.items()
            if each.finding.mode not in whole
            or (each.status == "new" and self._is_unanswered(each, sweep))
        }
        arrived = self._arrived(sweep, record, whole)
        for finding in sweep.findings:
            status = "new" if finding in arrived else _status(finding, sweep)
            standing = CurrentFinding(finding, status, record)
            if standing.status != "unreviewed" or finding.id not in self.findings:
                self.findings[finding.id] = standing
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
        ] + [(sweep, record)] * bool(sweep.problems)


def sweep_history(records: list[Record]) -> SweepHistory | None:
    with_a_sweep = [record for record in records if record.sweep]
    return SweepHistory(with_a_sweep) if with_a_sweep else None


def _status(finding: SweepFinding, sweep: Sweep) -> Status:
    if finding.known:
        return "known"
    return "new" if finding.mode in sweep.baselines else "unreviewed"


def _has_own_baseline(sweep: Sweep, mode: str) -> bool:
    return mode in sweep.baselines and mode not in sweep.borrowed


def _subjects(sweep: Sweep) -> set[tuple[str, str]]:
    return {(each.id, name) for each in sweep.findings for name in (each.subject, *each.also)}


def _reviewed_since(record: Record) -> Sweep:
    """A sweep that had no baseline when it ran is held to those that there are now."""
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
