"""Notes what this rank's scaler did, for `doctor.ranks` to compare with the others'."""

from typing import Any

import torch

from ampsuite.compat import watchpoints
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.observe.events import Scale, StepAttempt, WatchedScaler
from ampsuite.diagnose.doctor.observe.run import WatchedRun

_MOST_STEPS = 1000  # and as many again of the later ones at which something changed


class RankLog(Check):
    """Sends nothing to other ranks: a collective of the doctor's own could hang the run."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self.rank: int | None = None
        self._clocks: dict[StepAttempt, int | None] = {}
        self._rows: list[list[Any]] = []
        self._scale: float | None = None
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
        is_news = step.skipped or self._changed
        if len(self._rows) < _MOST_STEPS * (2 if is_news else 1):
            self._rows.append([step.number, clock, step.scale.value, step.skipped, *step.site[:2]])
        if is_news:
            self.run.on_news()

    def on_scale_updated(self, scaler: WatchedScaler, old: Scale, new: Scale) -> None:
        self._scale, self._changed = new.value, new.value != old.value

    def to_json(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "steps": self._rows,
            "scale": self._scale,
            "done": self.run.steps_done,
        }
