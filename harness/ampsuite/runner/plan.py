"""What the process that collects tells the one that records, which imports no torch."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from ampsuite.common.files import write_atomically
from ampsuite.results.records.decode import decode
from ampsuite.results.records.schema import (
    OK_VERDICTS,
    CaseText,
    Environment,
    Evidence,
    Result,
    Verdict,
)


@dataclass(frozen=True)
class Planned:
    """One selected trial."""

    id: str
    case: str
    scenario: str = ""
    cause: str | None = None
    profile: str | None = None  # under which it runs
    precision: str = ""
    profiles: list[str] = field(default_factory=list)  # whose records get it; if none, every one

    def result(self, verdict: Verdict, evidence: Evidence, message: str) -> Result:
        """For a trial that never got as far as a verdict of its own."""
        ok = verdict in OK_VERDICTS
        made = Result(self.id, self.case, verdict, ok, evidence, message, self.scenario, self.cause)
        return dataclasses.replace(made, precision=self.precision)


@dataclass
class Plan:
    environment: Environment
    trials: dict[str, Planned] = field(default_factory=dict)  # by pytest's node id
    cases: dict[str, CaseText] = field(default_factory=dict)
    timed_files: list[str] = field(default_factory=list)
    untimed: list[str] = field(default_factory=list)  # a team's cases that have no workload
    too_slow: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # for the summary
    problem: str | None = None  # with the environment: no case runs
    problem_cause: str | None = None
    usage_error: str | None = None


def save_plan(plan: Plan, folder: Path) -> None:
    write_atomically(folder / "plan.json", json.dumps(dataclasses.asdict(plan)))


def load_plan(folder: Path) -> Plan | None:
    """None if this was no run of cases, or if nothing got as far as collecting them."""
    path = folder / "plan.json"
    return decode(Plan, json.loads(path.read_text(encoding="utf-8"))) if path.exists() else None
