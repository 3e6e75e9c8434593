"""A case file and its trials, as pytest sees them."""

import contextlib
import dataclasses
import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ampsuite.common.paths import case_id, is_built_in, is_helper
from ampsuite.results.records.decode import decode
from ampsuite.results.records.schema import CaseText, Evidence, Result, Verdict
from ampsuite.results.records.write import publishable_result
from ampsuite.runner.last_words import LastWords
from ampsuite.runner.plan import Planned
from ampsuite.runner.profiles import runs_for

if TYPE_CHECKING:
    from ampsuite.runner.loading import Trial

TIME_LIMIT_S = 180
NAMED_PATHS = pytest.StashKey[list[str]]()  # those on the command line
_LEAST_IMPORT_S = 30  # a short --timeout is meant for scenarios, and libraries import slowly


def rerun_command(config: pytest.Config, result_id: str, profile: str | None) -> str:
    words = ["ampsuite", "run"] if config.getini("ampsuite_installed") else ["pytest", "-n1"]
    words += [*config.stash[NAMED_PATHS], *(f"--cases={folder}" for folder in config.option.cases)]
    if profile:
        words += ["--gpu", profile]
    elif config.option.device != "auto":
        words += ["--device", config.option.device]
    return shlex.join([*words, "--no-throughput", "--case", result_id])


def failure_text(config: pytest.Config, result: Result, profile: str | None) -> str:
    expected = f"expected: {result.expected}\n" if result.expected else ""
    return (
        f"{result.verdict} ({result.evidence})\n{expected}observed: {result.message}\n"
        f"rerun:    {rerun_command(config, result.id, profile)}"
    )


@dataclass
class Bench:
    """What the case files of one collecting process share."""

    device: str
    profiles: list[str]
    last_words: LastWords | None  # None without xdist, where no other process would take over
    texts: dict[str, CaseText] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)  # by the case's id
    helpers: list[str] = field(default_factory=list)

    @property
    def evidence(self) -> Evidence:
        return "emulated" if self.profiles else "gpu" if self.device == "cuda" else "cpu"


class CaseItem(pytest.Item):
    """Whatever happens to it, it ends with a result."""

    def __init__(self, *, planned: Planned, bench: Bench, **node: Any) -> None:
        super().__init__(**node)
        self.planned, self.bench = planned, bench
        self.result: Result | None = None

    def judge(self) -> Result:
        raise NotImplementedError

    def runtest(self) -> None:
        self.result = publishable_result(self.judge(), self.path)
        if self.result.verdict == "unsupported":
            pytest.skip(self.result.message)
        if not self.result.ok:
            pytest.fail(self.result.verdict, pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> str:
        if self.result is not None:
            return failure_text(self.config, self.result, self.planned.profile)
        if not is_built_in(self.path):  # a traceback would put its source into JUnit
            error = self.planned.result("error", self.bench.evidence, excinfo.exconly())
            shown = publishable_result(error, self.path)
            return failure_text(self.config, shown, self.planned.profile)
        rerun = rerun_command(self.config, self.planned.id, self.planned.profile)
        return f"{excinfo.getrepr(style='short')}\nrerun:    {rerun}"

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class TrialItem(CaseItem):
    def __init__(self, *, trial: "Trial", **node: Any) -> None:
        super().__init__(**node)
        self.trial = trial
        for marker in ("slow", "ranks"):
            if getattr(trial.spec, marker):
                self.add_marker(marker)
        self.extra_keyword_matches.update(filter(None, [trial.cause]))

    def judge(self) -> Result:
        from ampsuite.runner.execute import attempt
        from ampsuite.runner.faults import describe_failure, lost_the_gpu

        try:
            made = attempt(self.trial, self.bench.device, self.planned.profile)
        except pytest.skip.Exception as skipped:
            return self.planned.result("unsupported", self.bench.evidence, str(skipped))
        except Exception as error:
            if not lost_the_gpu(error):
                raise
            message = str(describe_failure(error))
            return self._retire(self.planned.result("error", self.bench.evidence, message))
        return self._retire(made.result()) if made.lost_the_gpu else made.result()

    def _retire(self, result: Result) -> Result:
        if self.bench.last_words:
            self.bench.last_words.retire(as_json(result))
        self.session.shouldfail = "this process has lost its card; with -n 1, a fresh one goes on"
        return result


class UnloadableItem(CaseItem):
    """Stands for all the trials of a case that could not be imported, which nobody knows."""

    def __init__(self, *, verdict: Verdict, reason: str, **node: Any) -> None:
        super().__init__(**node)
        self.verdict, self.reason = verdict, reason.encode(errors="replace").decode()

    def judge(self) -> Result:
        return self.planned.result(self.verdict, self.bench.evidence, self.reason)


class CaseFile(pytest.File):
    def __init__(self, *, bench: Bench, **node: Any) -> None:
        super().__init__(**node)
        self.bench = bench

    def collect(self) -> list[pytest.Item]:
        from ampsuite.runner.faults import is_ctrl_c
        from ampsuite.runner.loading import why_not

        case, last_words = case_id(self.path), self.bench.last_words
        if is_helper(self.path):
            self.bench.helpers.append(self.nodeid)
            return []
        if self.bench.paths.setdefault(case, self.path) != self.path:
            reason = f"another case has the id {case}; rename {self.nodeid}"
            return [self._unloadable(f"{case} ({self.path.parent.name})", "error", reason)]
        if last_words and last_words.is_deadly(self.path):
            reason = "importing it ended the process, or ran past the time limit"
            return [self._unloadable(case, "error", reason)]
        seconds = max(self.config.getoption("timeout", None) or TIME_LIMIT_S, _LEAST_IMPORT_S)
        try:
            with (
                last_words.importing(self.path, seconds) if last_words else contextlib.nullcontext()
            ):
                return list(self._trials())
        except pytest.skip.Exception as skipped:
            return [self._unloadable(case, "unsupported", str(skipped))]
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            return [self._unloadable(case, "error", why_not(self.path, error))]

    def _trials(self) -> Iterator[pytest.Item]:
        from ampsuite.runner.loading import describe, trials

        bench = self.bench
        # Checked here, where a text that no record could hold is still this case's error.
        bench.texts[case_id(self.path)] = decode(CaseText, json.loads(as_json(describe(self.path))))
        for trial in trials(self.path):
            about = trial.id, trial.case, trial.scenario, trial.cause
            for profile, filed_under in runs_for(trial, bench.profiles).items():
                where = f" on {','.join(filed_under)} (emulated)" if filed_under else ""
                name, planned = (
                    trial.id + where,
                    Planned(*about, profile, trial.precision, filed_under),
                )
                yield TrialItem.from_parent(
                    self, name=name, trial=trial, planned=planned, bench=bench
                )

    def _unloadable(self, name: str, verdict: Verdict, reason: str) -> pytest.Item:
        planned = Planned(name, name)
        return UnloadableItem.from_parent(
            self, name=name, planned=planned, bench=self.bench, verdict=verdict, reason=reason
        )


def as_json(value: Any) -> str:
    return json.dumps(dataclasses.asdict(value))
