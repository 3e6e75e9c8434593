"""The controller's half of the plugin: gathers results, and writes the record and the report.

A partial record is rewritten after every result, so a run that is killed keeps what was judged.
When the cases are over, it times the workloads, runs the sweep, and sets the exit status.
"""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import pytest

from ampsuite.common.paths import child_environment
from ampsuite.common.processes import kill_tree
from ampsuite.errors import REFUSAL_FILE, UserError
from ampsuite.results.gate.accepted import accepted_by_team
from ampsuite.results.gate.decision import exit_status, outstanding_in
from ampsuite.results.history.problems import ran_something, record_problem
from ampsuite.results.records.decode import decode
from ampsuite.results.records.schema import Evidence, Gpu, Record, Result, environment_error, now
from ampsuite.results.records.write import write_record
from ampsuite.runner import environment, summary
from ampsuite.runner.collection import among_cases, as_json, failure_text
from ampsuite.runner.machine import DriverTooOldError, host_resources, selectors
from ampsuite.runner.plan import Plan, load_plan
from ampsuite.runner.profiles import expected_on
from ampsuite.runner.throughput import measure_throughput
from ampsuite.runner.workers import BROKEN_ENVIRONMENT, Workers

_CRASHED = "its process died or was stopped: a crash, the time limit, or no memory left"
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class RecordBuilder:
    """The results so far, and their records: one for the device, or one for each GPU profile."""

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
        profiles: list[str | None] = [*self.profiles] or [None]
        made = [self._record(plan, profile, partial) for profile in profiles]
        return [record for record in made if record.results or record.partial]

    def save(self, record: Record) -> Path:
        record = dataclasses.replace(record, seconds=round(time.monotonic() - self._clock, 1))
        device = record.environment.device
        self._paths[device] = write_record(record, self.out, self._paths.get(device))
        return self._paths[device]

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


class Recorder:
    """The controller's pytest hooks."""

    def __init__(self, config: pytest.Config, workers: Workers, builder: RecordBuilder) -> None:
        self.config, self.workers, self.builder = config, workers, builder
        self.placement, self.scratch = workers.placement, workers.scratch
        self.variables = dict(os.environ)  # as they were before this process pinned itself
        self.plan: Plan | None = None
        self.lines: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        _require_writable(self.builder.out)
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                self._treat_as_ctrl_c(number)

    def _treat_as_ctrl_c(self, number: int) -> None:
        """So that a cancelled job or a closed terminal leaves no child behind. nohup is heeded."""
        previous = signal.getsignal(number)
        if previous != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)

            def restore() -> None:
                signal.signal(number, previous or signal.SIG_DFL)

            self.config.add_cleanup(restore)

    def pytest_report_header(self) -> str:
        gpus = self.placement.gpus
        where = f"{len(gpus)} x {gpus[0].name}" if gpus else "the CPU"
        return f"ampsuite: torch {environment.installed('torch')} on {where}"

    def pytest_runtest_logstart(self) -> None:
        if self.plan is None and (plan := load_plan(self.scratch)):
            self.plan = plan
            self.builder.save_draft(plan)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> None:
        self.pytest_runtest_logstart()
        if self.plan is None or (planned := self.plan.trials.get(crashitem)) is None:
            return
        lost = planned.result("error", self.builder.evidence, _CRASHED)
        report.ampsuite = self.workers.crash_files(report.node).exit_result() or as_json(lost)
        result = decode(Result, json.loads(report.ampsuite))
        report.longrepr = failure_text(self.config, result, planned.profile)
        if result.ok:  # losing the GPU was the failure that it expected
            report.outcome, report.when, report.longrepr = "passed", "call", None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.plan and hasattr(report, "ampsuite"):
            self.builder.results[report.nodeid] = decode(Result, json.loads(report.ampsuite))
            self.builder.save_draft(self.plan)

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        result = self.builder.results.get(report.nodeid) if hasattr(report, "ampsuite") else None
        if result is None or report.outcome != "passed":
            return None
        elsewhere = result.evidence != self.builder.evidence or result.evidence == "emulated"
        return "passed", ".", result.verdict + (f" ({result.evidence})" if elsewhere else "")

    def pytest_keyboard_interrupt(self) -> None:
        kill_tree(os.getpid())

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        interrupted = exitstatus == pytest.ExitCode.INTERRUPTED
        plan = load_plan(self.scratch) or self._plan_of_an_early_end(interrupted)
        if plan is None:
            return
        self.lines += plan.remarks
        cut_short = interrupted or bool(session.shouldfail or session.shouldstop)
        if plan.usage_error:
            session.exitstatus = self._refuse(plan.usage_error, pytest.ExitCode.USAGE_ERROR)
        elif not (plan.trials or plan.problem or cut_short):
            reason = "no case was selected, so there is no record"
            session.exitstatus = self._refuse(reason, pytest.ExitCode.NO_TESTS_COLLECTED)
        elif not self.config.option.collectonly:
            try:
                session.exitstatus = self._finish(plan, cut_short) or exitstatus
            except UserError as error:
                self.lines.append(f"ampsuite: {error}")
                session.exitstatus = BROKEN_ENVIRONMENT
            except KeyboardInterrupt:
                kill_tree(os.getpid())
                self.lines.append("Interrupted. The verdicts so far are recorded.")
                session.exitstatus = pytest.ExitCode.INTERRUPTED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.lines:
            terminalreporter.section("ampsuite")
            terminalreporter.write_line("\n".join(self.lines))

    def _refuse(self, reason: str, status: int) -> int:
        self.lines.append(f"ampsuite: {reason}")
        tell_the_parent(reason)
        return status

    def _plan_of_an_early_end(self, interrupted: bool) -> Plan | None:
        """For a run of cases that ended before they were collected."""
        paths = (Path(each).absolute() for each in self.config.args)
        if not interrupted or not any(among_cases(self.config, path) for path in paths):
            return None
        problem = "Python died while importing torch, its libraries or the cases"
        host = environment.describe_host(self.placement.device)
        return Plan(host, problem=problem if self.workers.died_outside_a_case else None)

    def _finish(self, plan: Plan, cut_short: bool) -> int:
        """Writes everything, and gives the exit status if pytest's own would be wrong."""
        self.lines += self.placement.remarks
        made = [self._complete(plan, record) for record in self.builder.records(plan, cut_short)]
        self.lines += summary.table(made)
        status = 0 if cut_short and not plan.problem else self._status(plan, made)
        if not cut_short:
            status = max([status, *self._run_other_gpu_types()], key=_severity)
        if not self.config.option.no_report:
            from ampsuite.results.site.build import build_report

            out = self.builder.out
            self.lines += build_report([out / "runs"], out)
            self.lines.append(f"report: {self._shown(out / 'index.html')}")
        return status

    def _status(self, plan: Plan, made: list[Record]) -> int:
        if plan.problem:
            return BROKEN_ENVIRONMENT
        if not any(map(ran_something, made)):
            self.lines.append("No case could run here, which is not a pass.")
            return pytest.ExitCode.NO_TESTS_COLLECTED
        accepted = accepted_by_team(None)
        for record in made:
            skipped = [c for c in outstanding_in(record, accepted) if c.kind == "unchecked"]
            self.lines += [f"not checked: {change.id}: {change.detail}" for change in skipped]
            if problem := record_problem(record):
                self.lines.append(f"not a pass, since {problem}")
        return int(exit_status(made, accepted) != 0)  # pytest's 2 would mean an interruption

    def _complete(self, plan: Plan, record: Record) -> Record:
        """Each stage finds the earlier ones on the disk, marked partial in case it is cut off."""
        option, stages = self.config.option, []
        if not (self.builder.profiles or plan.problem or record.partial):
            stages += [] if option.no_throughput else [self._time]
            stages += [self._sweep] if option.sweep else []
        try:
            for stage in stages:
                self.builder.save(dataclasses.replace(record, partial=True))
                record = stage(plan, record)
        except KeyboardInterrupt:
            record = dataclasses.replace(record, partial=True)
            raise
        finally:
            self.lines += summary.lines(record)
        self.lines.append(f"record: {self._shown(self.builder.save(record))}")
        return record

    def _time(self, plan: Plan, record: Record) -> Record:
        if plan.untimed:
            self.lines.append(f"not timed, as it has no Workload: {', '.join(plan.untimed)}")
        if not plan.timed_files:
            return record
        self._say("Timing the workloads, alone on the device")
        device, variables = self.placement.device, self.placement.variables(0)
        timing = measure_throughput(plan.timed_files, device, variables, self.scratch)
        self.lines += timing.omissions
        results = record.results + timing.errors
        return dataclasses.replace(record, results=results, throughput=timing.figures)

    def _sweep(self, plan: Plan, record: Record) -> Record:
        from ampsuite.sweep import launch as sweep

        option, placement = self.config.option, self.placement
        modes = sweep.parse_modes(option.sweep)
        self._say(f"Sweeping: {', '.join(modes)}")
        workers = min(len(getattr(option, "tx", [])) or 1, host_resources()[0])
        found = sweep.run(modes, placement.device, workers, placement.variables, option.subjects)
        return dataclasses.replace(record, sweep=found)

    def _run_other_gpu_types(self) -> list[int]:
        """A record is of one type of GPU, so a mixed host runs the same command for each."""
        statuses = []
        for gpus in self.placement.other_types:
            self._say(f"Running again, on the {gpus[0].name}")
            variables = {**self.variables, "CUDA_VISIBLE_DEVICES": selectors(gpus)}
            variables["PYTHONPATH"] = child_environment()["PYTHONPATH"]
            invoked = self.config.invocation_params
            command = [sys.executable, "-m", "pytest", *map(str, invoked.args), "--no-report"]
            statuses.append(subprocess.call(command, cwd=invoked.dir, env=variables))
        return statuses

    def _say(self, text: str) -> None:
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write(f"\n{text}\n", flush=True)

    def _shown(self, path: Path) -> Path:
        here = self.config.invocation_params.dir
        return path.relative_to(here) if path.is_relative_to(here) else path


def record_old_driver(config: pytest.Config, error: DriverTooOldError) -> None:
    """A record for each type of GPU, which tells "cannot run here" from a broken environment."""
    host = environment.describe_host("cuda")
    for name in error.gpus:
        builder = RecordBuilder(config, [], "gpu")
        _require_writable(builder.out)
        described = dataclasses.replace(host, gpu=Gpu(name, driver=error.driver))
        plan = Plan(described, problem=str(error), problem_cause="gpu-unsupported")
        builder.save(*builder.records(plan, partial=False))


def _require_writable(out: Path) -> None:
    nearest = next(filter(Path.exists, (out / "runs", out, *out.parents)))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise pytest.UsageError(f"--out: {nearest} is not a folder that can be written to")


def tell_the_parent(refusal: str) -> None:
    """Lets `matrix` tell bad arguments, which end it, from a broken environment."""
    if name := os.environ.get(REFUSAL_FILE):
        Path(name).write_text(refusal, encoding="utf-8")


def _severity(status: int) -> tuple[bool, bool]:
    return status not in (0, 1), status != 0
