"""Counts steps, and takes each one from its start to its outcome."""

from typing import Any

from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe import ledger
from ampsuite.diagnose.doctor.observe.events import Call, Optimizer, StepAttempt, WatchedScaler
from ampsuite.diagnose.doctor.observe.gradients import Gradients
from ampsuite.diagnose.doctor.observe.listener import Listener
from ampsuite.diagnose.doctor.observe.run import WatchedRun


class EnoughSteps(SystemExit):
    """Ends the script at --max-steps. Like any SystemExit, it gets past `except Exception`."""


class Steps(Listener):
    def __init__(self, run: WatchedRun, gradients: Gradients, max_steps: int | None) -> None:
        self._run = run
        self._gradients = gradients
        self._tracer = gradients.tracer
        self._max_steps = max_steps
        self._round: set[Optimizer] = set()  # stepped in this step: a GAN's two count as one
        self._last_round: set[Optimizer] = set()
        self._iteration_over = False
        self.in_scaler = False
        self.optimizer_ran = False
        run.tell.subscribe(self)

    def begin(self, optimizer: Any, scaler: WatchedScaler | None, closure: bool) -> StepAttempt:
        run = self._run
        target = run.optimizer(optimizer)
        if target in self._round or not self._round:
            if run.steps_done == self._max_steps:
                run.notes[f"The run was stopped after {run.steps_done} steps, as asked."] = None
                raise EnoughSteps(0)
            run.steps_done += 1
            self._last_round, self._round = self._round, set()
            run.budget.next_step(run.steps_done, run.trail.host_bytes())
            run.readback.eager = run.budget.suspicious
        self._round.add(target)
        run.step = run.steps_done
        run.readback.poll()
        scale = scaler.scale if scaler else None
        return StepAttempt(target, scaler, scale, sites.here(), run.steps_done, closure)

    def judge(self, step: StepAttempt) -> None:
        run = self._run
        if step.scaler is None:  # a scaler's unscaling has done this already
            self._gradients.catch_up(step.optimizer.slots)
        run.tell.on_edits_end()
        step.histories = ledger.histories(step.optimizer.slots)
        run.tell.on_step_begins(step)

    def settle(self, step: StepAttempt, skipped: bool) -> None:
        run = self._run
        step.skipped = skipped
        run.seen.steps_skipped += skipped
        run.seen.skipped_at_start += skipped and not run.seen.steps_applied
        run.seen.steps_applied += not skipped and any(each.fresh for each in step.histories)
        if skipped:
            run.suspect("skip")
        elif step.number % 100 == 0:
            run.budget.allay("skip")
        run.tell.on_step_settled(step)

    def end(self, step: StepAttempt) -> None:
        run, target = self._run, step.optimizer
        run.tell.on_step_ends(step)
        for history in step.histories:
            if history.fresh and history.last:
                history.last.consumed = True
        gone = [slot for slot in run.ledger.changed(target.slots) if slot.mark is None]
        ledger.rewrite(gone, lambda _: ledger.EMPTY)
        ledger.rewrite(target.slots, lambda old: ledger.after_step(old, target, step.number))
        target.steps += 1
        run.last_step_at = run.tick()
        target.last_step = Call(step.site, run.last_step_at, step.number)
        run.trail.mark_iteration_end()
        self._iteration_over = True
        self._tracer.resume()

    def on_work_begins(self) -> None:
        """A forward or backward pass after a step: what was kept of that step can go."""
        run = self._run
        run.readback.poll()
        if not self._iteration_over:
            return
        self._iteration_over = False
        if self._round >= self._last_round:
            run.step = run.steps_done + 1
        run.release_iteration()
        run.tell.on_iteration_begins()
