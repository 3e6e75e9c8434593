"""The sweep's findings across columns, with what is new first."""

from collections import Counter
from dataclasses import dataclass

from ampsuite.results.baselines import known_findings
from ampsuite.results.baselines.known_findings import Triage
from ampsuite.results.history.merge import version_order
from ampsuite.results.history.sweeps import SweepHistory, baselines
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.records.schema import SweepFinding
from ampsuite.results.site.columns import describe

# A finding's state in a column -> the class, glyph and words of its cell. Most serious first.
CELLS = {
    "new": ("regressed", "✕!", "new"),
    "unreviewed": ("unsupported", "✕?", "unreviewed"),
    "known": ("reproduced", "✕", "known"),
    "absent": ("absent", "✓", "not found"),
    "unswept": ("not-run", "·", "not swept for it"),
}


@dataclass(frozen=True)
class FindingRow:
    finding: SweepFinding  # as in the newest column that has its most serious state
    column: Timeline
    states: list[str]  # one for each swept column
    reach: list[tuple[str, str]]  # a state, and the columns that are in it
    alive: bool  # on the newest release that was swept for it
    script: str
    triage: Triage | None

    @property
    def state(self) -> str:
        return self.reach[0][0]


@dataclass(frozen=True)
class SweepView:
    columns: dict[Timeline, SweepHistory]
    rows: list[FindingRow]

    def counts(self, column: Timeline) -> Counter[str]:
        return Counter(each.status for each in self.columns[column].findings.values())

    @property
    def real(self) -> list[FindingRow]:
        """The findings that were triaged as bugs, one for each root."""
        names = {row.finding.id for row in self.rows}
        return [
            row
            for row in self.rows
            if row.triage and row.triage.verdict == "real" and row.triage.same_as not in names
        ]


def build_sweep(columns: list[Timeline]) -> SweepView:
    swept = {column: column.sweeps for column in columns if column.sweeps}
    names = {name for each in swept.values() for name in each.findings}
    triage = known_findings.triage() if names else {}
    rows = [_row(name, swept, triage.get(name)) for name in names]
    rows.sort(key=lambda r: (r.state != "new", not r.alive, r.finding.subject, r.finding.id))
    return SweepView(swept, rows)


def _row(name: str, swept: dict[Timeline, SweepHistory], triage: Triage | None) -> FindingRow:
    shown = {column: each.findings[name] for column, each in swept.items() if name in each.findings}
    column = max(shown, key=lambda c: (-list(CELLS).index(shown[c].status), version_order(c)))
    finding = shown[column].finding
    states: dict[Timeline, str] = {
        each: "absent" if swept[each].could_show(shown[column]) else "unswept" for each in swept
    }
    states |= {each: standing.status for each, standing in shown.items()}
    # Another kind of hardware that never showed it does not mend it.
    kinds = {swept[each].hardware for each in shown}
    answered = [c for c in swept if states[c] != "unswept" and swept[c].hardware in kinds]
    reach = [
        (state, describe({c for c in swept if states[c] == state}, list(swept)))
        for state in CELLS
        if state in states.values()
    ]
    alive = max(map(version_order, shown)) == max(map(version_order, answered))
    script = finding.script or _known_script(name, swept[column].hardware)
    return FindingRow(finding, column, list(states.values()), reach, alive, script, triage)


def _known_script(name: str, hardware: str) -> str:
    """A record leaves out the script of a finding that its baseline holds."""
    baseline = baselines().get(hardware)
    return (
        "\n".join(baseline.findings[name].script) if baseline and name in baseline.findings else ""
    )
