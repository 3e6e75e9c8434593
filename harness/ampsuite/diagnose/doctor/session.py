"""One watch over this process, from the first patch to the last."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ampsuite.compat.patching import erase_hidden_frames, with_subclasses
from ampsuite.compat.watchpoints import GradScaler
from ampsuite.diagnose.doctor.checks.autocast import Autocast
from ampsuite.diagnose.doctor.checks.backward_range import BackwardRange
from ampsuite.diagnose.doctor.checks.by_hand import ByHand
from ampsuite.diagnose.doctor.checks.call_order import CallOrder
from ampsuite.diagnose.doctor.checks.clipping import Clipping
from ampsuite.diagnose.doctor.checks.coarse import Coarse
from ampsuite.diagnose.doctor.checks.collapse import Collapse
from ampsuite.diagnose.doctor.checks.dtypes import Dtypes
from ampsuite.diagnose.doctor.checks.errors import Errors
from ampsuite.diagnose.doctor.checks.inference import Inference
from ampsuite.diagnose.doctor.checks.no_gradient import NoGradient
from ampsuite.diagnose.doctor.checks.nonfinite import NonFinite
from ampsuite.diagnose.doctor.checks.rank_log import RankLog
from ampsuite.diagnose.doctor.checks.refusals import Refusals
from ampsuite.diagnose.doctor.checks.regions import CompiledBackward, MissedModel
from ampsuite.diagnose.doctor.checks.rounded_updates import RoundedUpdates
from ampsuite.diagnose.doctor.checks.schedule import Schedule
from ampsuite.diagnose.doctor.checks.starved import Starved
from ampsuite.diagnose.doctor.checks.state import LostState
from ampsuite.diagnose.doctor.checks.vanishing import Vanishing
from ampsuite.diagnose.doctor.findings import Diagnosis, arrange, check_ids
from ampsuite.diagnose.doctor.observe import tracer
from ampsuite.diagnose.doctor.observe.engines import Engines
from ampsuite.diagnose.doctor.observe.gradients import Gradients
from ampsuite.diagnose.doctor.observe.modules import Modules
from ampsuite.diagnose.doctor.observe.optimizers import Optimizers
from ampsuite.diagnose.doctor.observe.run import WatchedRun, headline
from ampsuite.diagnose.doctor.observe.scalers import Scalers
from ampsuite.diagnose.doctor.observe.spying import Spies
from ampsuite.diagnose.doctor.observe.steps import EnoughSteps, Steps
from ampsuite.diagnose.doctor.render import render

# Where two checks speak up at the same event, the earlier one's finding leads.
_CHECKS = (
    *(Refusals, LostState, Autocast, Errors, Dtypes, RoundedUpdates, Clipping, CallOrder),
    *(NoGradient, ByHand, NonFinite, Inference, CompiledBackward, BackwardRange, Collapse),
    *(Starved, Coarse, Vanishing, Schedule, MissedModel),
)


_RUNNING: set["Session"] = set()


class Session:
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
        self._news_at_fork: tuple[int, int] | None = None

    def start(self, midway: bool) -> None:
        """`midway`: the script has already imported names and made objects."""
        _RUNNING.add(self)
        for check in self._checks:
            self.run.tell.subscribe(check)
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
        run.guard.call(run.tell.on_finish)
        diagnosis = self.diagnosis()
        run.guard.active = False
        run.trail.clear()
        tracer.forget_callers()
        return diagnosis

    def forked(self) -> None:
        """A loader's worker should not pay for tracing; a rank resumes it at its first forward."""
        self._gradients.tracer.pause()
        self.run.disown_tensors()
        self._news_at_fork = self._news()

    def is_idle_fork(self) -> bool:
        return self._news_at_fork == self._news() and _workers_error() is None

    def _news(self) -> tuple[int, int]:
        return self.run.seen.backward_passes, len(self.run.sightings)

    def diagnosis_if_it_failed(self) -> Diagnosis:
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
        findings = [each.with_scenario(error) for each in arrange(run.findings())]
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
