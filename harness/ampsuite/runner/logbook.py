"""The results so far, and the records that they make. The disk always has all that was judged."""

import dataclasses
import time
from pathlib import Path

import pytest

from ampsuite.results.records.schema import Evidence, Record, Result, environment_error, now
from ampsuite.results.records.write import write_record
from ampsuite.runner import environment, summary
from ampsuite.runner.plan import Plan
from ampsuite.runner.profiles import expected_on


class Logbook:
    def __init__(self, config: pytest.Config, profiles: list[str], evidence: Evidence) -> None:
        self.config, self.profiles, self.evidence = config, profiles, evidence
        here = config.invocation_params.dir
        # pytest may take any folder above `--cases DIR` for its root.
        in_a_project = config.inipath is not None and here.is_relative_to(config.inipath.parent)
        self.out = here / (
            config.option.out or (config.rootpath if in_a_project else here) / "reports"
        )
        self.results: dict[str, Result] = {}  # by pytest's node id
        self._started, self._clock = now(), time.monotonic()
        self._paths: dict[str, Path] = {}  # by device or profile

    def records(self, plan: Plan, partial: bool) -> list[Record]:
        columns: list[str | None] = [*self.profiles] or [None]
        made = [self._record(plan, profile, partial) for profile in columns]
        return [record for record in made if record.results or record.partial]

    def save(self, record: Record) -> Path:
        record = dataclasses.replace(record, seconds=round(time.monotonic() - self._clock, 1))
        column = record.environment.device
        self._paths[column] = write_record(record, self.out, self._paths.get(column))
        return self._paths[column]

    def save_draft(self, plan: Plan) -> None:
        """After each result, so it leaves out the bulk: the curves and the cases' text."""
        for record in self.records(plan, partial=True):
            if record.results or record.not_run:
                results = [dataclasses.replace(result, curves={}) for result in record.results]
                self.save(dataclasses.replace(record, results=results, cases={}))

    def _record(self, plan: Plan, profile: str | None, partial: bool) -> Record:
        option = self.config.option
        described = dataclasses.replace(
            plan.environment, channel=option.channel, runner=option.runner or None
        )
        if profile:
            described = environment.with_profile(described, profile)
        if plan.problem:
            return environment_error(described, plan.problem, plan.problem_cause)
        results, not_run = [], []
        for node, planned in plan.trials.items():
            if planned.profiles and profile not in planned.profiles:
                continue
            if node in self.results:
                result = self.results[node]
                is_shared = planned.profiles and planned.profile != profile
                results.append(expected_on(described, result) if is_shared else result)
            elif partial:
                not_run.append(planned.id)
            else:
                reason = "it was collected, and never reported"
                results.append(planned.result("error", self.evidence, reason))
        ran = {result.case for result in results}
        return Record(
            described,
            results,
            started=self._started,
            partial=partial,
            not_run=not_run,
            selection=summary.selection(self.config),
            too_slow=plan.too_slow,
            cases={case: text for case, text in plan.cases.items() if case in ran},
        )
