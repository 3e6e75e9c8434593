"""Watches this process: for a `watch()` block, or until exit under `ampsuite doctor`."""

import atexit
import contextlib
import dataclasses
import gc
import itertools
import json
import multiprocessing
import multiprocessing.util
import os
import sys
import time
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from ampsuite.compat import watchpoints
from ampsuite.compat.patching import erase_hidden_frames, with_subclasses
from ampsuite.compat.watchpoints import GradScaler
from ampsuite.diagnose.doctor.advice import fix_for
from ampsuite.diagnose.doctor.checks.autocast import (
    AutocastCache,
    AutocastNotApplied,
    CompiledBackward,
    GpuSupport,
)
from ampsuite.diagnose.doctor.checks.errors import Errors
from ampsuite.diagnose.doctor.checks.no_gradient import NoGradient
from ampsuite.diagnose.doctor.checks.nonfinite_gradients import NonFiniteGradients, ScaleCollapse
from ampsuite.diagnose.doctor.checks.nonfinite_values import NonFiniteLoss, NonFiniteOutputs
from ampsuite.diagnose.doctor.checks.precision_loss import PrecisionLoss
from ampsuite.diagnose.doctor.checks.saved_state import SavedState
from ampsuite.diagnose.doctor.checks.scaled_gradients import Clipping, CustomBackward, ManualUpdates
from ampsuite.diagnose.doctor.checks.scaler_calls import CallOrder, PlainStep, Schedule
from ampsuite.diagnose.doctor.checks.underflow import GradientUnderflow, RoundsToZero
from ampsuite.diagnose.doctor.checks.weight_dtypes import RoundedUpdates, WeightDtypes
from ampsuite.diagnose.doctor.diagnosis import Diagnosis, arrange, check_ids, render
from ampsuite.diagnose.doctor.observe.backward import Gradients
from ampsuite.diagnose.doctor.observe.events import Scale, StepAttempt, WatchedScaler
from ampsuite.diagnose.doctor.observe.forward import Modules, forget_callers
from ampsuite.diagnose.doctor.observe.run import Check, Listener, WatchedRun, headline
from ampsuite.diagnose.doctor.observe.spying import Spies
from ampsuite.diagnose.doctor.observe.steps import Engines, EnoughSteps, Optimizers, Scalers, Steps
from ampsuite.errors import UserError

# Where two checks report at the same event, the earlier one's finding leads.
_CHECKS = (
    GpuSupport,
    SavedState,
    AutocastCache,
    Errors,
    WeightDtypes,
    RoundedUpdates,
    Clipping,
    CallOrder,
    PlainStep,
    CustomBackward,
    NoGradient,
    ManualUpdates,
    NonFiniteLoss,
    NonFiniteOutputs,
    CompiledBackward,
    NonFiniteGradients,
    ScaleCollapse,
    GradientUnderflow,
    PrecisionLoss,
    RoundsToZero,
    Schedule,
    AutocastNotApplied,
)
_RUNNING: set["Session"] = set()

_MOST_STEPS = 1000  # and as many again of the later ones at which something changed

_SECONDS_BETWEEN_REPORTS = 2.0
_PROMPT_REPORTS = 64
_until_exit = contextlib.ExitStack()


class Session:
    """One watch over this process, from the first patch to the diagnosis."""

    def __init__(self, max_steps: int | None = None) -> None:
        self.run = run = WatchedRun()
        self.log = RankLog(run)
        self._spies = Spies(run.guard)
        self._gradients = Gradients(run)
        steps = Steps(run, self._gradients, max_steps)
        self._scalers = Scalers(run, self._gradients, steps)
        self._optimizers = Optimizers(run, self._gradients, steps)
        self._engines = Engines(run, self._gradients, steps)
        self._checks = [*(kind(run) for kind in _CHECKS), self.log]
        self._activity_at_fork: tuple[int, int] | None = None

    def start(self, midway: bool) -> None:
        """`midway`: the script has already imported names and made objects."""
        _RUNNING.add(self)
        for check in self._checks:
            self.run.events.subscribe(check)
        modules = Modules(self.run, self._gradients.tracer)
        observers = (self._gradients, self._scalers, self._optimizers, self._engines, modules)
        for part in (*observers, *self._checks):
            self.run.guarded(part.install, self._spies)
        if midway:
            self.run.guard.call(self._spies.follow_imports)
            self.run.guard.call(self._adopt_existing)
        self._gradients.tracer.resume()

    def _adopt_existing(self) -> None:
        """A notebook has usually made its optimizer and scaler in an earlier cell."""
        kinds = {*with_subclasses(torch.optim.Optimizer), *with_subclasses(GradScaler)}
        everything = gc.get_objects()
        for thing in itertools.compress(everything, map(kinds.__contains__, map(type, everything))):
            self._scalers.adopt(thing)
            self._optimizers.adopt(thing)

    def stop(self, crash: BaseException | None) -> Diagnosis:
        """Restores torch, lets the checks finish, and judges the error that ended the run."""
        run = self.run
        _RUNNING.discard(self)
        self._gradients.tracer.allowed = False
        self._gradients.tracer.pause()
        self._spies.close()
        crash = crash or _workers_error()
        is_exit = isinstance(crash, SystemExit) and not crash.code
        if crash is not None and not is_exit:
            run.crash, run.ended_badly = headline(crash), True
            run.guard.call(run.failed, crash)
        run.guard.call(run.readback.poll, True)
        run.guard.call(run.events.on_finish)
        diagnosis = self.diagnosis()
        run.guard.active = False
        run.op_log.clear()
        forget_callers()
        return diagnosis

    def forked(self) -> None:
        """A loader's worker should not pay for tracing; a rank resumes it at its first forward."""
        self._gradients.tracer.pause()
        self.run.disown_tensors()
        self._activity_at_fork = self._activity()

    def is_idle_fork(self) -> bool:
        """Whether this is a forked child that never trained, such as a loader's worker."""
        return self._activity_at_fork == self._activity() and _workers_error() is None

    def _activity(self) -> tuple[int, int]:
        return self.run.seen.backward_passes, len(self.run.pending)

    def diagnosis_if_it_failed(self) -> Diagnosis:
        """Some patterns are findings only in a run that fails, which only its parent can see."""
        known, self.run.ended_badly = self.run.ended_badly, True
        diagnosis = self.diagnosis()
        self.run.ended_badly = known
        return diagnosis

    def diagnosis(self) -> Diagnosis:
        run = self.run
        notes = list(run.notes)
        if faults := run.guard.faults:
            notes.append(
                f"The doctor itself failed {len(faults)} times and may have missed something. "
                f"The training was not affected. First: {faults[0]}"
            )
        explained = run.crash in run.explained_errors
        error = run.crash if run.crash and explained else ""
        findings = [
            dataclasses.replace(each.with_scenario(error), remedy=fix_for(each, run.setup))
            for each in arrange(run.findings())
        ]
        return Diagnosis(findings, run.seen, notes, [], run.crash, explained, len(faults))


def _workers_error() -> BaseException | None:
    """What a spawned rank is ending on. It tells its parent, and never calls `sys.excepthook`."""
    leaving = sys.exc_info()[1] if multiprocessing.parent_process() else None
    return leaving.__context__ if isinstance(leaving, SystemExit) else leaving


def _after_fork() -> None:
    for session in _RUNNING:
        session.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def watch(
    *, ignore: Collection[str] = (), max_steps: int | None = None, quiet: bool = False
) -> Iterator[Diagnosis]:
    """Diagnoses the training that runs inside the block.

    Gives a `Diagnosis`, which is filled in when the block ends, and printed to stderr unless
    `quiet`. An exception from the block goes on its way. torch is left as it was found.
    """
    ignore = check_ids([ignore] if isinstance(ignore, str) else ignore)
    result = Diagnosis()
    session = Session(max_steps)
    crash: Any = None
    try:
        session.start(midway=True)
        yield result
    except EnoughSteps:
        pass
    except BaseException as error:
        crash = error
        erase_hidden_frames(error)
        raise
    finally:
        vars(result).update(vars(session.stop(crash).without(ignore)))
        if not quiet:
            print(render(result), file=sys.stderr)


class RankLog(Check):
    """Records what this rank's scaler did, for `launch.merge_reports` to compare.

    It sends nothing to other ranks: a collective of the doctor's own could hang the run.
    """

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self.rank: int | None = None
        self._clocks: dict[StepAttempt, int | None] = {}
        self._rows: list[list[Any]] = []
        self._changed = False

    def on_work_begins(self) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank = torch.distributed.get_rank()

    def on_step_begins(self, step: StepAttempt) -> None:
        if self.rank is not None and step.scaler is not None and len(self._clocks) < _MOST_STEPS:
            self._clocks[step] = watchpoints.collectives_so_far()

    def on_step_settled(self, step: StepAttempt) -> None:
        if step not in self._clocks or step.scale is None:
            return
        clock = self._clocks.pop(step)
        is_notable = step.skipped or self._changed
        if len(self._rows) < _MOST_STEPS * (2 if is_notable else 1):
            self._rows.append([step.number, clock, step.scale.value, step.skipped, *step.site[:2]])
        if is_notable:
            self.run.on_change()

    def on_scale_updated(self, scaler: WatchedScaler, old: Scale, new: Scale) -> None:
        self._changed = new.value != old.value

    def to_json(self) -> dict[str, Any]:
        return {"rank": self.rank, "steps": self._rows, "done": self.run.steps_done}


def emulate_cuda(folder: Path) -> None:
    """Turns the emulation on until exit. If it cannot, the script could not run, so it exits."""
    from ampsuite.compat.emulation import emulated_cuda

    try:
        _until_exit.enter_context(emulated_cuda())
    except UserError as error:
        (folder / "refused.txt").write_text(str(error), encoding="utf-8")
        os._exit(2)


class Reporter(Listener):
    """Keeps this process's report on disk, so that it survives a kill or a crash in C."""

    def __init__(self, folder: Path, max_steps: int | None) -> None:
        self._folder = folder
        self._path = self._folder / f"{uuid.uuid4().hex}.json"
        self._crash: BaseException | None = None
        self._written, self._writes, self._has_changed, self._over = 0.0, 0, False, False
        self._session = session = Session(max_steps)
        session.start(midway=False)
        session.run.on_change = self._changed
        session.run.events.subscribe(self)
        atexit.register(self.finish)
        os.register_at_fork(after_in_child=self._forked)
        multiprocessing.util.register_after_fork(self, Reporter._finish_with_worker)
        self._print_exception, sys.excepthook = sys.excepthook, self._uncaught

    def _forked(self) -> None:
        """The child may be a rank, or only a loader's worker: it starts a report of its own."""
        self._path = self._folder / f"{uuid.uuid4().hex}.json"

    def _finish_with_worker(self) -> None:
        multiprocessing.util.Finalize(None, self.finish, exitpriority=0)

    def _changed(self) -> None:
        self._has_changed = True
        if self._writes < _PROMPT_REPORTS:
            self._write(self._session.diagnosis())

    def on_step_ends(self, step: StepAttempt) -> None:
        is_due = time.monotonic() - self._written > _SECONDS_BETWEEN_REPORTS
        if is_due or (self._has_changed and self._writes < _PROMPT_REPORTS):
            self._has_changed = False
            self._write(self._session.diagnosis())

    def _uncaught(self, kind: Any, error: BaseException, traceback: Any) -> None:
        self._crash = error
        erase_hidden_frames(error)
        self._print_exception(kind, error, error.__traceback__)

    def finish(self) -> None:
        if self._over or self._session.is_idle_fork():
            return
        self._over = True
        self._write(self._session.stop(self._crash or getattr(sys, "last_value", None)))

    def _write(self, diagnosis: Diagnosis) -> None:
        self._written, self._writes = time.monotonic(), self._writes + 1
        report = {
            "diagnosis": diagnosis.to_json(),
            # A process cannot see its own exit status, and `sys.exit(1)` on a NaN loss matters.
            "if_it_failed": self._session.diagnosis_if_it_failed().to_json(),
            "log": self._session.log.to_json(),
        }
        try:
            draft = self._path.with_suffix(".draft")
            draft.write_text(json.dumps(report), encoding="utf-8")
            draft.replace(self._path)
        except OSError:  # the disk is full: that must not stop the training
            return
