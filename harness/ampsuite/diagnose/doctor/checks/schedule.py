"""A learning-rate schedule that counts steps which the scaler skipped."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.observe.events import Optimizer, StepAttempt
from ampsuite.diagnose.doctor.observe.run import WatchedRun


@dataclass
class Progress:
    steps: list[StepAttempt] = field(default_factory=list)  # since the schedule last advanced
    rates: list[Any] | None = None
    varies: bool = False  # a constant schedule cannot run ahead


class Schedule(Check):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._progress: weakref.WeakKeyDictionary[Optimizer, Progress] = weakref.WeakKeyDictionary()

    def on_step_ends(self, step: StepAttempt) -> None:
        progress = self._progress.get(step.optimizer)
        if progress is None:
            progress = self._progress[step.optimizer] = Progress()
        progress.steps = [*progress.steps[:1], step]

    def on_scheduler_stepped(self, scheduler: Any) -> None:
        inner: Any = getattr(scheduler, "optimizer", None)
        while id(inner) not in self.run.optimizers and hasattr(inner, "optimizer"):
            inner = inner.optimizer
        optimizer = self.run.optimizers.get(id(inner))
        if optimizer is None or hasattr(scheduler, "patience"):
            return
        progress = self._progress.setdefault(optimizer, Progress())
        steps, progress.steps = progress.steps, []
        rates = [rate for group in optimizer.groups if isinstance(rate := group.get("lr"), float)]
        progress.varies |= not rates or progress.rates not in (None, rates)
        progress.rates = rates
        # More than one step since the last time: a schedule by epoch, which skips do not shift.
        if len(steps) == 1 and steps[0].scaler is not None:
            step, site, name = steps[0], sites.here(), type(scheduler).__name__
            self.run.readback.then(lambda: self._judge(step, site, name, progress))

    def _judge(self, step: StepAttempt, site: sites.Site, name: str, progress: Progress) -> None:
        if step.skipped:
            scale = (
                f" at a scale of {step.scale.value:g}" if step.scale and step.scale.value else ""
            )
            self.run.report(
                "scheduler-on-skipped-step",
                site,
                f"The scaler skipped step {step.number}{scale}, and {name} advanced all the same. "
                "The schedule runs one step further ahead of the weights with every skip.",
                step=step.number,
                holds=lambda: progress.varies,
            )
